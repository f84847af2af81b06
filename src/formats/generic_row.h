// The reader of generic_blocks.h for one row as a file stores it. The bytes need no alignment.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "formats/generic_blocks.h"
#include "formats/half.h"

namespace outrider {

struct RowReader {
  using Word = std::uint32_t;
  const std::byte* start;

  template <class Unit>
  [[nodiscard]] Word read(int at) const {
    Unit unit = 0;
    std::memcpy(&unit, start + at, sizeof unit);
    return unit;
  }

  [[nodiscard]] Word word(int at) const { return read<std::uint32_t>(at); }
  [[nodiscard]] Word pair(int at) const { return read<std::uint16_t>(at); }
  [[nodiscard]] Word byte(int at) const { return read<std::uint8_t>(at); }
  [[nodiscard]] float half(int at) const { return float_from_f16(pair(at)); }
  static float number(Word word) { return static_cast<float>(static_cast<std::int32_t>(word)); }
  static float from_bits(Word word) { return std::bit_cast<float>(word); }
  static Word grid(Word index) { return kCodeBooks.points[index]; }
};

// The two codes that mean "not a number" never reach a block; they would read as +-480.
constexpr float float_from_e4m3(std::uint32_t code) {
  return std::bit_cast<float>((code & 128) << 24 | (code & 127) << 20) * 0x1p120F;
}

// What a code stands for before it is scaled.
template <class Format>
float code_value(std::size_t code) {
  static constexpr auto kValues = [] {
    std::array<float, 1 << Format::kCodeBits> values{};
    for (int i = 0; i < 1 << Format::kCodeBits; ++i) {
      if constexpr (Format::kCodeBits == 8) {
        values[i] = float_from_e4m3(i);
      } else {
        values[i] = static_cast<float>(Format::quant(i));
      }
    }
    return values;
  }();
  return kValues[code];
}

}  // namespace outrider
