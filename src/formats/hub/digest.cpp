#include "formats/hub/digest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <span>
#include <utility>

namespace outrider::hub {

bool is_digest(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string sha1_of(std::string_view text) {
  std::array<unsigned char, kSha1Digits / 2> digest{};
  EVP_Digest(text.data(), text.size(), digest.data(), nullptr, EVP_sha1(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

DigestCheck::DigestCheck(std::string expected, std::uint64_t size)
    : expected_(std::move(expected)), state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const bool is_git_blob = expected_.size() == kSha1Digits;
  EVP_DigestInit_ex(state_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr);
  if (is_git_blob) add(fmt::format("blob {}{}", size, '\0'));
}

void DigestCheck::add(std::string_view bytes) { EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size()); }

bool DigestCheck::holds() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(state_.get(), digest.data(), &length);
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(length), "")) == expected_;
}

}  // namespace outrider::hub
