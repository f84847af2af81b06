// The checksums that hubs list: SHA-256 of a large file's content, or a small file's Git blob id.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace outrider::hub {

inline constexpr std::size_t kSha1Digits = 40;
inline constexpr std::size_t kSha256Digits = 64;

// Digests become file names, so nothing else may pass for one.
bool is_digest(std::string_view text, std::size_t digits);
inline bool is_digest(std::string_view text) { return is_digest(text, kSha1Digits) || is_digest(text, kSha256Digits); }

std::string sha1_of(std::string_view text);

// Compares the bytes of a file of `size` bytes, as they come, with its digest.
class DigestCheck {
 public:
  DigestCheck(std::string expected, std::uint64_t size);

  void add(std::string_view bytes);
  // Call it once, after the last bytes.
  [[nodiscard]] bool holds();

 private:
  std::string expected_;
  std::shared_ptr<evp_md_ctx_st> state_;
};

}  // namespace outrider::hub
