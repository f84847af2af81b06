// Takes the place of the C library's single-precision functions in the test of stored bits. Libraries differ in their
// last bit. Rounding from long double gives the same float with any of them, but for about one input in 2^39.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#include <cmath>

extern "C" {
float expf(float x) noexcept { return static_cast<float>(expl(x)); }
float logf(float x) noexcept { return static_cast<float>(logl(x)); }
float log1pf(float x) noexcept { return static_cast<float>(log1pl(x)); }
float powf(float x, float y) noexcept { return static_cast<float>(powl(x, y)); }
float sinf(float x) noexcept { return static_cast<float>(sinl(x)); }
float cosf(float x) noexcept { return static_cast<float>(cosl(x)); }
void sincosf(float x, float* sine, float* cosine) noexcept {
  *sine = sinf(x);
  *cosine = cosf(x);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
