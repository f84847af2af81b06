#pragma once

#include <array>
#include <cstdint>

namespace outrider {

// An image in a prompt, as the prefix cache knows it. Its tokens are placeholders, which do not tell images apart.
struct ImageKey {
  int first = 0;                          // the index of its first token
  int count = 0;                          // of its tokens
  std::array<std::uint8_t, 32> digest{};  // a cryptographic hash of its content and grid

  bool operator==(const ImageKey&) const = default;
};

}  // namespace outrider
