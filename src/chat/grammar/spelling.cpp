#include "chat/grammar/spelling.h"

#include <algorithm>
#include <array>
#include <bit>

namespace outrider::grammar {
namespace {

constexpr char32_t kAstral = 0x10000;

// Where a rule chooses among strings, printable ASCII has no \u escapes. Otherwise a model whose own word is ruled out
// would be offered a backslash in its place.
bool may_escape_any(const TextScope& scope, const TextCursor& cursor, char32_t first, char32_t last) {
  if (!scope.rule.listed && !scope.rule.dfa) return scope.may_push_any(cursor, first, last);
  return scope.may_push_any(cursor, first, std::min<char32_t>(last, 0x1F)) ||
         scope.may_push_any(cursor, std::max<char32_t>(first, 0x7F), last);
}

char32_t first_after(char32_t high_surrogate) { return kAstral + ((high_surrogate - kSurrogates) << 10U); }

}  // namespace

bool Spelling::feed(char byte, char quote, const TextScope& scope, TextCursor& cursor) {
  const auto code = static_cast<unsigned char>(byte);
  switch (state_) {
    case State::Between:
      if (quote == 0 || (byte != '\\' && code >= 0x20)) break;
      state_ = State::Backslash;
      return byte == '\\' && (scope.may_push_any(cursor, quote, quote) || scope.may_push_any(cursor, '\\', '\\') ||
                              may_escape_any(scope, cursor, 0, kCharacterEnd));
    case State::Utf8:
      break;
    case State::Backslash:
      return feed_escape(byte, quote, scope, cursor);
    case State::Hex:
      return feed_hex(byte, scope, cursor);
    case State::LowBackslash:
      state_ = State::LowU;
      return byte == '\\';
    case State::LowU:
      state_ = State::Hex;
      due_ = 4;
      bits_ = 0;
      return byte == 'u';
  }
  return feed_utf8(code, scope, cursor);
}

bool Spelling::finish(char32_t c, const TextScope& scope, TextCursor& cursor) {
  *this = {};
  return scope.push(cursor, c);
}

bool Spelling::feed_utf8(unsigned char byte, const TextScope& scope, TextCursor& cursor) {
  const int ones = std::countl_one(byte);
  if (state_ == State::Between) {
    if (ones == 0) return scope.push(cursor, byte);
    if (ones == 1 || ones > 4) return false;
    state_ = State::Utf8;
    due_ = ones - 1;
    bits_ = byte & (0x7FU >> ones);
    least_ = std::array<char32_t, 3>{0x80, 0x800, kAstral}[ones - 2];
  } else {
    if (ones != 1) return false;
    bits_ = (bits_ << 6U) | (byte & 0x3FU);
    if (--due_ == 0) return finish(bits_, scope, cursor);
  }
  return scope.may_push_any(cursor, std::max<char32_t>(least_, bits_ << (6U * due_)), ((bits_ + 1) << (6U * due_)) - 1);
}

bool Spelling::feed_escape(char byte, char quote, const TextScope& scope, TextCursor& cursor) {
  if (byte == 'u') {
    state_ = State::Hex;
    due_ = 4;
    return hex_may_go_on(scope, cursor);
  }
  if (byte == quote) return finish(quote, scope, cursor);
  const std::size_t at = std::string_view("\"\\/bfnrt").find(byte);
  return at != std::string_view::npos && finish("\"\\/\b\f\n\r\t"[at], scope, cursor);
}

bool Spelling::hex_may_go_on(const TextScope& scope, const TextCursor& cursor) const {
  const char32_t first = bits_ << (4U * due_);
  const char32_t last = ((bits_ + 1) << (4U * due_)) - 1;
  if (least_ != 0) {
    return last >= kLowSurrogates && first < kSurrogatesEnd &&
           scope.may_push_any(cursor, least_ + std::max(first, kLowSurrogates) - kLowSurrogates,
                              least_ + std::min<char32_t>(last, kSurrogatesEnd - 1) - kLowSurrogates);
  }
  if (may_escape_any(scope, cursor, first, last)) return true;
  return last >= kSurrogates && first < kLowSurrogates &&
         scope.may_push_any(cursor, first_after(std::max(first, kSurrogates)),
                            first_after(std::min<char32_t>(last + 1, kLowSurrogates)) - 1);
}

bool Spelling::feed_hex(char byte, const TextScope& scope, TextCursor& cursor) {
  const std::size_t digit = std::string_view("0123456789abcdefABCDEF").find(byte);
  if (digit == std::string_view::npos) return false;
  bits_ = (bits_ << 4U) | static_cast<char32_t>(digit < 16 ? digit : digit - 6);
  --due_;
  if (!hex_may_go_on(scope, cursor)) return false;
  if (due_ > 0) return true;
  if (least_ != 0) return finish(least_ + bits_ - kLowSurrogates, scope, cursor);
  if (bits_ < kSurrogates || bits_ >= kSurrogatesEnd) return finish(bits_, scope, cursor);
  least_ = first_after(bits_);
  state_ = State::LowBackslash;
  return true;
}

}  // namespace outrider::grammar
