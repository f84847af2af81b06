#pragma once

#include <vector>

namespace outrider {

// RoPE, stretched by YaRN if `factor` is above 1.
struct Rope {
  double base = 10'000;
  double factor = 1;
  int original_context = 0;
  double beta_fast = 32;
  double beta_slow = 1;

  // For ops::Attention, which rotates the first `size` dimensions of a head.
  [[nodiscard]] std::vector<float> frequencies(int size) const;
  [[nodiscard]] float scale() const;
};

}  // namespace outrider
