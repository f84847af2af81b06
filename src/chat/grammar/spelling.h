// Turns the bytes of a string into characters: UTF-8, and between quotes JSON's escapes. Part of a character is taken
// only if some character that begins so may come next.
#pragma once

#include <cstdint>

#include "chat/grammar/text_cursor.h"

namespace outrider::grammar {

class Spelling {
 public:
  // `quote` is zero where there are no escapes. The caller deals with the quote that ends the string. After false,
  // neither this nor the cursor is of any use.
  bool feed(char byte, char quote, const TextScope& scope, TextCursor& cursor);
  [[nodiscard]] bool between_characters() const { return state_ == State::Between; }

  bool operator==(const Spelling&) const = default;

 private:
  enum class State : std::uint8_t { Between, Utf8, Backslash, Hex, LowBackslash, LowU };

  bool feed_utf8(unsigned char byte, const TextScope& scope, TextCursor& cursor);
  bool feed_escape(char byte, char quote, const TextScope& scope, TextCursor& cursor);
  bool feed_hex(char byte, const TextScope& scope, TextCursor& cursor);
  [[nodiscard]] bool hex_may_go_on(const TextScope& scope, const TextCursor& cursor) const;
  bool finish(char32_t c, const TextScope& scope, TextCursor& cursor);

  State state_ = State::Between;
  std::uint8_t due_ = 0;  // bytes or digits
  char32_t bits_ = 0;
  char32_t least_ = 0;  // that these bytes may spell; after a high surrogate, the first character that it begins
};

}  // namespace outrider::grammar
