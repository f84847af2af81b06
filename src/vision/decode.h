// From an image file to its pixels as a viewer shows them: upright, on white, and the first frame of an animation.
// The format is known by the first bytes. Colour profiles and gamma are ignored, as they were in training.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "vision/pixels.h"

namespace outrider::vision {

inline constexpr std::size_t kMaxImageBytes = std::size_t{32} << 20;
inline constexpr std::int64_t kMaxImagePixels = std::int64_t{8192} * 8192;
inline constexpr int kMaxAspectRatio = 200;

// what() follows the image's name: "is a damaged PNG: ...".
class BadImage : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Reads only the header, and checks the limits. Both throw BadImage.
Size upright_size(std::string_view file);
Pixels decode(std::string_view file);

}  // namespace outrider::vision
