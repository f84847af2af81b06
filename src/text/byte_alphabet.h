#pragma once

#include <array>

namespace outrider {

// GPT-2's alphabet spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
inline constexpr auto kByteOfLetter = [] {
  std::array<int, 0x144> bytes{};
  bytes.fill(-1);
  int spare = 0x100;
  for (int byte = 0; byte < 0x100; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : spare++] = byte;
  }
  return bytes;
}();

}  // namespace outrider
