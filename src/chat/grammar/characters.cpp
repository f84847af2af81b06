#include "chat/grammar/characters.h"

#include <utf8proc.h>

#include <algorithm>

#include "chat/grammar/dfa.h"
#include "chat/jinja/strings.h"

namespace outrider::grammar {
namespace {

// Characters in a row that have the same properties.
struct Run {
  char32_t first = 0;
  char32_t last = 0;
  std::string_view category;
  bool pictographic = false;
};

std::vector<Run> find_runs() {
  std::vector<Run> runs;
  int category = -1;
  for (char32_t c = 0; c < kCharacterEnd; ++c) {
    const auto point = static_cast<utf8proc_int32_t>(c);
    const utf8proc_property_t& property = *utf8proc_get_property(point);
    const bool pictographic = property.boundclass == UTF8PROC_BOUNDCLASS_EXTENDED_PICTOGRAPHIC;
    if (std::exchange(category, property.category) != property.category || runs.back().pictographic != pictographic) {
      runs.push_back({.first = c, .category = utf8proc_category_string(point), .pictographic = pictographic});
    }
    runs.back().last = c;
  }
  return runs;
}

}  // namespace

CharacterSet::CharacterSet(std::initializer_list<std::pair<char32_t, char32_t>> ranges) {
  for (const auto& [first, last] : ranges) add(first, last);
}

std::optional<CharacterSet> CharacterSet::with_property(std::string_view name) {
  if (name == "Emoji_Component") {
    return CharacterSet{{'#', '#'},         {'*', '*'},        {'0', '9'},         {0x200D, 0x200D},
                        {0x20E3, 0x20E3},   {0xFE0F, 0xFE0F},  {0x1F1E6, 0x1F1FF}, {0x1F3FB, 0x1F3FF},
                        {0x1F9B0, 0x1F9B3}, {0xE0020, 0xE007F}};
  }
  if (name == "Letter" || name == "Mark" || name == "Number" || name == "Punctuation") name = name.substr(0, 1);
  static const std::vector<Run> kRuns = find_runs();
  CharacterSet set;
  for (const Run& run : kRuns) {
    if (name == "Extended_Pictographic" ? run.pictographic : !name.empty() && run.category.starts_with(name)) {
      set.add(run.first, run.last);
    }
  }
  return set.edges_.empty() ? std::nullopt : std::optional(set);
}

void CharacterSet::add(char32_t first, char32_t last) {
  const auto from = std::ranges::lower_bound(edges_, first) - edges_.begin();
  const auto to = std::ranges::upper_bound(edges_, last + 1) - edges_.begin();
  auto at = edges_.erase(edges_.begin() + from, edges_.begin() + to);
  if (to % 2 == 0) at = edges_.insert(at, last + 1);
  if (from % 2 == 0) edges_.insert(at, first);
}

void CharacterSet::add(const CharacterSet& other) {
  for (std::size_t i = 0; i < other.edges_.size(); i += 2) add(other.edges_[i], other.edges_[i + 1] - 1);
}

CharacterSet CharacterSet::complement() const {
  CharacterSet rest;
  char32_t first = 0;
  for (std::size_t i = 0; i < edges_.size(); i += 2) {
    if (edges_[i] > first) rest.add(first, edges_[i] - 1);
    first = edges_[i + 1];
  }
  if (first < kCharacterEnd) rest.add(first, kCharacterEnd - 1);
  return rest;
}

bool CharacterSet::contains(char32_t c) const {
  return (std::ranges::upper_bound(edges_, c) - edges_.begin()) % 2 == 1;
}

bool CharacterSet::contains_any(char32_t first, char32_t last) const {
  const auto edge = std::ranges::upper_bound(edges_, first);
  return (edge - edges_.begin()) % 2 == 1 || (edge != edges_.end() && *edge <= last);
}

std::u32string to_characters(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    const std::string_view character = jinja::first_character(text);
    const std::int32_t point = jinja::point_of(character);
    characters += point < 0 ? U'\uFFFD' : static_cast<char32_t>(point);
    text.remove_prefix(character.size());
  }
  return characters;
}

std::string to_utf8(std::u32string_view characters) {
  std::string text;
  for (const char32_t c : characters) jinja::append_character(text, static_cast<std::int32_t>(c));
  return text;
}

}  // namespace outrider::grammar
