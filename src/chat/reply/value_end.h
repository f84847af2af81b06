// Where an argument's text ends in a call that a grammar holds. The grammar and the reply parser both ask here, so they
// cannot disagree. A value ends only at tags that fit together, and never within a call that it quotes.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace outrider {

class ValueEndings {
 public:
  struct Ending {
    std::string text;
    std::size_t next_tag = 0;  // where the tag after the value begins in it
  };

  // The tag of one of these keys ends a value even if the value was not closed.
  explicit ValueEndings(const std::vector<std::string>& keys);
  ValueEndings() : ValueEndings(std::vector<std::string>()) {}

  [[nodiscard]] std::span<const Ending> beginning_with(std::string_view text) const;

 private:
  std::vector<Ending> endings_;  // sorted
};

class ValueEnd {
 public:
  struct Step {
    std::string text;           // that has turned out to be part of the value
    std::string_view next_tag;  // as far as it is written, if the value has ended
  };

  Step feed(char byte, const ValueEndings& endings);
  // The bytes that may be the start of an ending.
  [[nodiscard]] const std::string& held() const { return held_; }

  bool operator==(const ValueEnd&) const = default;

 private:
  std::string held_;
  bool quoting_ = false;
  std::size_t matched_ = 1;  // of the line that begins or ends a quoted call; a value begins a line
};

}  // namespace outrider
