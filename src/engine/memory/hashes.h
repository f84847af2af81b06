#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>

struct evp_md_ctx_st;

namespace outrider {

using Digest = std::array<std::uint8_t, 32>;
using Checksum = std::array<std::uint64_t, 2>;

// XXH3 runs at the speed of memory. It finds damage, but no collision that was made on purpose.
Checksum checksum(std::span<const std::byte> bytes);

// SHA-256, for whatever a request can choose.
class Hasher {
 public:
  Hasher();

  Hasher& add_bytes(std::span<const std::byte> bytes);
  // With its length, so that neighbours cannot run into each other.
  Hasher& add_text(std::string_view text) { return add(text.size()).add_bytes(std::as_bytes(std::span(text))); }
  template <class T>
    requires std::has_unique_object_representations_v<T> || std::is_floating_point_v<T>
  Hasher& add(const T& value) {
    return add_bytes(std::as_bytes(std::span(&value, 1)));
  }
  // It then starts again.
  Digest finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> state_;
};

}  // namespace outrider
