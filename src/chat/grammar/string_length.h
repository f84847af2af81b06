// Limits on a string's length are counted here and not in the grammar, where each position would cost a walk through
// the vocabulary. The grammar lets such a string begin with a probe, a text that no token spells, and a matcher tries
// the probes to learn which string it has entered.
#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/schema.h"
#include "text/token.h"
#include "text/utf8.h"

namespace outrider {

inline constexpr char kProbeStart = '\x01';

struct LengthLimits {
  static constexpr int kNone = std::numeric_limits<int>::max();

  int least = 0;
  int most = kNone;
  JsonTypes argument_types = 0;  // of a tool's argument, written between tags; none for a string in JSON

  [[nodiscard]] std::string probe() const;
  auto operator<=>(const LengthLimits&) const = default;
};

// Whether a string may begin after this byte.
constexpr bool may_open_string(char c) { return c == '"' || c == '\n'; }

// The inside of one string, as far as it is written.
class CountedString {
 public:
  explicit CountedString(LengthLimits limits) : limits_(limits) {}

  // Reads up to the string's end, and gives the number of bytes, or nothing if they break a limit.
  std::optional<std::size_t> read(std::string_view bytes);
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] int room() const { return limits_.most - length_; }
  [[nodiscard]] bool may_be_other_text() const { return end_matched_ > 0 || length_ == 0 || !word_.empty(); }

 private:
  bool read_json(char c);
  bool read_argument(char c);

  LengthLimits limits_;
  int length_ = 0;         // in characters
  int end_matched_ = 0;    // the last so many of them may be the start of the closing tag
  std::string_view word_;  // what is left of the word, such as null, that the argument may be in place of a string
  bool escaped_ = false;
  bool ended_ = false;
};

// A vocabulary, sorted so that a mask can be cut down without reading all of it.
class TokenLengths {
 public:
  explicit TokenLengths(std::vector<std::string> tokens);

  [[nodiscard]] const std::string& bytes(TokenId token) const { return tokens_[token]; }
  // A bad sequence would reach the client as an unknown number of replacement characters, so none may be written.
  void remove_broken(const Utf8Check& text, std::span<std::uint32_t> mask) const;
  void remove_misfits(const CountedString& string, std::span<std::uint32_t> mask) const;
  // The tokens that might open a string and break one of these limits as well.
  [[nodiscard]] std::vector<TokenId> risky(std::span<const LengthLimits> limits) const;

 private:
  std::vector<std::string> tokens_;
  std::vector<TokenId> fragments_;               // not valid UTF-8 on their own
  std::vector<TokenId> delimiters_;              // with a byte that opens, escapes or ends a string
  std::vector<std::vector<TokenId>> by_length_;  // all but the delimiters
};

inline bool has_token(std::span<const std::uint32_t> mask, TokenId token) {
  return ((mask[token / 32] >> (token % 32)) & 1U) != 0;
}
inline void remove_token(std::span<std::uint32_t> mask, TokenId token) { mask[token / 32] &= ~(1U << (token % 32)); }

}  // namespace outrider
