#include "chat/grammar/text_cursor.h"

#include <algorithm>
#include <span>
#include <utility>

namespace outrider::grammar {
namespace {

// Two texts that have had no choice but to be alike for so long are taken to have one later.
constexpr int kMaxLookahead = 128;

std::span<const std::u32string> possible_words(const TextRule& rule, const TextCursor& cursor) {
  return std::span(rule.words).subspan(cursor.state, cursor.end - cursor.state);
}

// A word that ends here sorts before every character.
auto character_at(int place) {
  return [place](const std::u32string& word) { return std::ssize(word) > place ? std::int64_t{word[place]} : -1; };
}

}  // namespace

// A long list would overflow the stack if each link freed the next.
Written::~Written() {
  while (previous_ && previous_.use_count() == 1) previous_ = std::exchange(previous_->previous_, nullptr);
}

bool TextScope::was_written(std::u32string_view text) const {
  for (const Written* item = written; item != nullptr; item = item->previous(), work.add(1)) {
    if (item->text() == text) return true;
  }
  return false;
}

bool TextScope::is_open(int word) const {
  work.add(1);
  return (!allows_word || allows_word(word)) && !was_written(rule.words[word]);
}

std::vector<std::u32string_view> TextScope::traps(const TextCursor& cursor) const {
  std::vector<std::u32string_view> found;
  if (rule.listed || (rule.most == kUnlimited && (!rule.dfa || rule.dfa->endless()))) return found;
  for (auto word = std::ranges::lower_bound(rule.words, cursor.text);
       word != rule.words.end() && word->starts_with(cursor.text); ++word, work.add(1)) {
    found.emplace_back(*word);
  }
  for (const Written* item = written; item != nullptr; item = item->previous(), work.add(1)) {
    if (item->text().starts_with(cursor.text)) found.emplace_back(item->text());
  }
  return found;
}

bool TextScope::is_alive(const TextCursor& cursor) const {
  if (!rule.listed) {
    if (lookahead == kMaxLookahead || traps(cursor).empty() || may_end(cursor)) return true;
    ++lookahead;
    const bool goes_on = may_push_any(cursor, 0, kCharacterEnd - 1);
    --lookahead;
    return goes_on;
  }
  for (int word = cursor.state; word < cursor.end; ++word) {
    if (is_open(word)) return true;
  }
  return false;
}

bool TextScope::may_end(const TextCursor& cursor) const {
  if (rule.listed) {
    return cursor.state < cursor.end && std::ssize(rule.words[cursor.state]) == cursor.length && is_open(cursor.state);
  }
  return cursor.length >= rule.least && (!rule.dfa || rule.dfa->shortest(cursor.state) == 0) &&
         !std::ranges::binary_search(rule.words, cursor.text) && !was_written(cursor.text);
}

bool TextScope::push(TextCursor& cursor, char32_t c) const {
  if (rule.listed) {
    const auto words = possible_words(rule, cursor);
    const auto kept = std::ranges::equal_range(words, std::int64_t{c}, {}, character_at(cursor.length++));
    cursor.state += static_cast<int>(kept.begin() - words.begin());
    cursor.end = cursor.state + static_cast<int>(kept.size());
    return is_alive(cursor);
  }
  if (rule.dfa) cursor.state = rule.dfa->next(cursor.state, c);
  if (cursor.state == Dfa::kDead) return false;
  if ((rule.dfa ? rule.dfa->shortest(cursor.state) : 0) >= rule.most - cursor.length) return false;
  if (rule.most != kUnlimited || cursor.length < rule.least) ++cursor.length;
  if (!remembered && rule.words.empty()) return true;
  cursor.text += c;
  work.add(8 + (std::ssize(cursor.text) / 16));
  return is_alive(cursor);
}

char32_t TextScope::first_allowed(const TextCursor& cursor, char32_t from) const {
  if (rule.listed) {
    const auto words = possible_words(rule, cursor);
    const auto word = std::ranges::lower_bound(words, std::int64_t{from}, {}, character_at(cursor.length));
    return word == words.end() ? kCharacterEnd : (*word)[cursor.length];
  }
  if (rule.dfa) return rule.dfa->first_allowed(cursor.state, from, rule.most - cursor.length);
  if (cursor.length == rule.most) return kCharacterEnd;
  return from >= kSurrogates && from < kSurrogatesEnd ? kSurrogatesEnd : from;
}

bool TextScope::may_push_any(const TextCursor& cursor, char32_t first, char32_t last) const {
  last = std::min<char32_t>(last, kCharacterEnd - 1);
  for (char32_t c = first_allowed(cursor, first); c <= last; c = first_allowed(cursor, c + 1)) {
    TextCursor next = cursor;
    if (push(next, c)) return true;
  }
  return false;
}

const std::u32string& TextScope::text_of(const TextCursor& cursor) const {
  return rule.listed ? rule.words[cursor.state] : cursor.text;
}

bool allows(const TextRule& rule, std::u32string_view text) {
  if (std::ranges::binary_search(rule.words, text, std::less<>())) return rule.listed;
  return !rule.listed && std::ssize(text) >= rule.least && std::ssize(text) <= rule.most &&
         (!rule.dfa || rule.dfa->accepts(text));
}

}  // namespace outrider::grammar
