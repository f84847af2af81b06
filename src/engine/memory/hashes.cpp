#include "engine/memory/hashes.h"

#include <openssl/evp.h>

#include <stdexcept>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace outrider {

Checksum checksum(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Hasher::Hasher() : state_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!state_ || EVP_DigestInit_ex(state_.get(), EVP_sha256(), nullptr) != 1) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  }
}

Hasher& Hasher::add_bytes(std::span<const std::byte> bytes) {
  EVP_DigestUpdate(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Digest Hasher::finish() {
  Digest digest{};
  if (EVP_DigestFinal_ex(state_.get(), digest.data(), nullptr) != 1 ||
      EVP_DigestInit_ex(state_.get(), nullptr, nullptr) != 1) {
    throw std::runtime_error("OpenSSL cannot compute SHA-256");
  }
  return digest;
}

}  // namespace outrider
