// Follows one string through its rule, character by character. A cursor is never left where no ending is possible.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "chat/grammar/grammar.h"

namespace outrider::grammar {

// Counts the time that reading takes, in steps of about 5 ns.
struct Work {
  std::int64_t done = 0;
  std::int64_t limit = std::numeric_limits<std::int64_t>::max();

  void add(std::int64_t steps) {
    done += steps;
    if (done > limit)
      throw std::runtime_error("the schema or grammar takes too long to enforce at this point of the reply");
  }
};

// The keys of an object, or the items of an array, that may not come again. Readings share the older part of the list.
class Written {
 public:
  Written(std::u32string text, std::shared_ptr<const Written> previous)
      : text_(std::move(text)), previous_(std::move(previous)) {}
  Written(const Written&) = delete;
  Written& operator=(const Written&) = delete;
  ~Written();

  [[nodiscard]] const std::u32string& text() const { return text_; }
  [[nodiscard]] const Written* previous() const { return previous_.get(); }

 private:
  std::u32string text_;
  mutable std::shared_ptr<const Written> previous_;
};

struct TextCursor {
  int state = 0;        // of the automaton, or the first listed word that is still possible
  int end = 0;          // of the listed words that are still possible
  int length = 0;       // is not counted further than the rule cares
  std::u32string text;  // is kept only where some texts are ruled out

  bool operator==(const TextCursor&) const = default;
};

// A rule, and what the rest of the reply rules out besides.
struct TextScope {
  const TextRule& rule;
  Work& work;
  bool remembered = false;  // the text will join `written`
  const Written* written = nullptr;
  std::function<bool(int)> allows_word;  // by its place in a listed rule; all are allowed if this is empty
  mutable int lookahead = 0;             // characters that is_alive() is trying out

  // Whether the text can still end.
  [[nodiscard]] bool is_alive(const TextCursor& cursor) const;
  [[nodiscard]] bool may_end(const TextCursor& cursor) const;
  // Returns false, and leaves the cursor useless, if the character may not come next.
  bool push(TextCursor& cursor, char32_t c) const;
  [[nodiscard]] bool may_push_any(const TextCursor& cursor, char32_t first, char32_t last) const;

  // Of a cursor that may end.
  [[nodiscard]] const std::u32string& text_of(const TextCursor& cursor) const;
  // The texts that are ruled out and begin like this one, if they may leave it no way to end.
  [[nodiscard]] std::vector<std::u32string_view> traps(const TextCursor& cursor) const;
  [[nodiscard]] bool was_written(std::u32string_view text) const;

 private:
  [[nodiscard]] bool is_open(int word) const;
  [[nodiscard]] char32_t first_allowed(const TextCursor& cursor, char32_t from) const;
};

bool allows(const TextRule& rule, std::u32string_view text);

}  // namespace outrider::grammar
