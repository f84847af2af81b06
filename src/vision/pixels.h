#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace outrider::vision {

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

// 8-bit RGB, row by row from the top.
struct Pixels {
  Pixels() = default;
  explicit Pixels(Size size, std::uint8_t grey = 0) : size(size), rgb(row_bytes() * size.height, grey) {}

  [[nodiscard]] std::size_t row_bytes() const { return std::size_t{3} * size.width; }
  [[nodiscard]] std::uint8_t* row(int y) { return rgb.data() + y * row_bytes(); }
  [[nodiscard]] const std::uint8_t* row(int y) const { return rgb.data() + y * row_bytes(); }

  Size size;
  std::vector<std::uint8_t> rgb;
};

}  // namespace outrider::vision
