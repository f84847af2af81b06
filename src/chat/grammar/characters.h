// Sets of Unicode characters, and text as characters.
#pragma once

#include <compare>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace outrider::grammar {

class CharacterSet {
 public:
  CharacterSet() = default;
  // Each range is its first and its last character.
  CharacterSet(std::initializer_list<std::pair<char32_t, char32_t>> ranges);

  // What \p{name} stands for: a general category such as L or Lu, or one of the two properties that emoji need.
  static std::optional<CharacterSet> with_property(std::string_view name);

  void add(char32_t first, char32_t last);
  void add(const CharacterSet& other);
  [[nodiscard]] CharacterSet complement() const;
  [[nodiscard]] bool contains(char32_t c) const;
  [[nodiscard]] bool contains_any(char32_t first, char32_t last) const;
  // In rising order, the characters at which it begins and ceases to contain them.
  [[nodiscard]] const std::vector<char32_t>& edges() const { return edges_; }

  auto operator<=>(const CharacterSet&) const = default;

 private:
  std::vector<char32_t> edges_;
};

// A byte that is not UTF-8 becomes U+FFFD.
std::u32string to_characters(std::string_view text);
std::string to_utf8(std::u32string_view characters);

}  // namespace outrider::grammar
