#pragma once

#include <cstdint>
#include <span>

#include "text/token.h"

namespace outrider::grammar {

// Follows tokens through a grammar of any kind, and says which may come next.
class TokenMatcher {
 public:
  // Past this much work, in steps of about 5 ns, fill_mask() and accept() throw std::runtime_error.
  static constexpr std::int64_t kMaxWork = 12'000'000;

  TokenMatcher() = default;
  TokenMatcher(const TokenMatcher&) = delete;
  TokenMatcher& operator=(const TokenMatcher&) = delete;
  virtual ~TokenMatcher() = default;

  virtual void fill_mask(std::span<std::uint32_t> mask) = 0;
  // Returns false, and changes nothing, if the token is not allowed.
  virtual bool accept(TokenId token) = 0;
  // Takes back one step, and so on for at least 32.
  virtual void undo() = 0;
  [[nodiscard]] virtual bool may_end() = 0;
};

}  // namespace outrider::grammar
