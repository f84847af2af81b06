#include "chat/grammar/token_index.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "chat/grammar/regex.h"
#include "text/utf8.h"

namespace outrider::grammar {
namespace {

using Entry = std::pair<std::string_view, TokenId>;

// A mask for each length would be too much for a vocabulary with longer tokens, and a model can do without them.
constexpr std::size_t kLongestToken = 256;
constexpr std::array kQuotes{'"', '\'', '\0'};

constexpr int kMostColumnsForGroups = 8;
constexpr std::size_t kMostGroups = 16'384;

Trie make_trie(const std::vector<Entry>& sorted) {
  Trie trie(1);
  std::vector<int> path{0};
  const auto close_down_to = [&](std::size_t depth) {
    for (; path.size() > depth; path.pop_back()) trie[path.back()].end = static_cast<int>(trie.size());
  };
  std::string_view previous;
  for (const auto& [bytes, token] : sorted) {
    // A second token with the same bytes gets a node of its own.
    const std::size_t common = std::ranges::mismatch(previous, bytes).in2 - bytes.begin();
    close_down_to(std::min(common + 1, bytes.size()));
    while (path.size() <= bytes.size()) {
      trie.push_back({.byte = bytes[path.size() - 1], .depth = static_cast<std::uint16_t>(path.size())});
      path.push_back(static_cast<int>(trie.size()) - 1);
    }
    trie.back().token = token;
    previous = bytes;
  }
  close_down_to(0);
  return trie;
}

bool is_plain(char c, char quote) {
  if (quote == 0) return c != '\n' && c != '<' && c != '>';
  return c != quote && c != '\\' && static_cast<unsigned char>(c) >= 0x20;
}

// Calls `step(state, character, token or -1)` at the end of each character in the trie, and goes on beneath if that
// returns true. `takes_wide(state)` says whether anything but ASCII may follow. Returns the number of nodes visited.
template <class State, class TakesWide, class Step>
std::int64_t walk_characters(const TokenIndex& tokens, State first, TakesWide takes_wide, Step step) {
  struct Place {
    State state;
    int due = 0;  // bytes of a character
    char32_t bits = 0;
  };
  const Trie& trie = tokens.all();
  std::vector<Place> places(tokens.longest() + 1, {.state = first});
  std::int64_t visited = 0;
  for (int at = 1; at < std::ssize(trie); ++visited) {
    const TrieNode& node = trie[at];
    const auto byte = static_cast<unsigned char>(node.byte);
    Place place = places[node.depth - 1];
    bool alive = true;
    if (place.due > 0) {
      place.bits = (place.bits << 6U) | (byte & 0x3FU);
      --place.due;
    } else if (byte < 0x80) {
      place.bits = byte;
    } else {
      place.due = std::countl_one(byte) - 1;
      place.bits = byte & (0x3FU >> place.due);
      alive = place.due > 0 && place.due < 4 && takes_wide(place.state);
    }
    if (alive && place.due == 0) alive = step(place.state, place.bits, node.token);
    places[node.depth] = place;
    at = alive ? at + 1 : node.end;
  }
  return visited;
}

}  // namespace

TokenIndex::TokenIndex(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {
  std::vector<Entry> sorted;
  for (TokenId token = 0; token < tokenizer.size(); ++token) {
    if (!bytes(token).empty()) sorted.emplace_back(bytes(token), token);
    if (tokenizer.kind(token) == TokenKind::Markup) markup_.push_back(token);
  }
  std::ranges::sort(sorted);
  all_ = make_trie(sorted);

  const Mask none((tokenizer.size() + 31) / 32);
  no_longer_than_ = {none};
  std::array<std::vector<Entry>, kQuotes.size()> others;
  for (Division& division : divisions_) division.plain = none;
  for (const Entry& entry : sorted) {
    const std::string_view text = entry.first;
    Utf8Check check;
    const bool whole = check.read(text) && !check.in_character();
    for (std::size_t i = 0; i < kQuotes.size(); ++i) {
      const bool plain = whole && std::ranges::all_of(text, [&](char c) { return is_plain(c, kQuotes[i]); });
      plain ? set_token(divisions_[i].plain, entry.second, true) : others[i].push_back(entry);
    }
    const std::size_t length =
        std::ranges::count_if(text, [](char c) { return std::countl_one(static_cast<unsigned char>(c)) != 1; });
    no_longer_than_.resize(std::max(no_longer_than_.size(), text.size() + 1), none);
    set_token(no_longer_than_[length], entry.second, true);
  }
  for (std::size_t i = 0; i < kQuotes.size(); ++i) divisions_[i].others = make_trie(others[i]);
  for (std::size_t length = 1; length < no_longer_than_.size(); ++length) {
    for (std::size_t i = 0; i < none.size(); ++i) no_longer_than_[length][i] |= no_longer_than_[length - 1][i];
  }
}

std::string_view TokenIndex::bytes(TokenId token) const {
  const TokenKind kind = tokenizer_.kind(token);
  const std::string_view text = tokenizer_.token_bytes(token);
  return (kind == TokenKind::Ordinary || kind == TokenKind::Markup) && text.size() <= kLongestToken ? text : "";
}

const TokenIndex::Division& TokenIndex::division(char quote) const {
  return divisions_[std::ranges::find(kQuotes, quote) - kQuotes.begin()];
}

const Mask& TokenIndex::within(int room) const { return no_longer_than_[std::min(room, longest())]; }

Mask TokenIndex::within(int room, const Dfa& dfa, int state, std::int64_t& work) const {
  using Place = std::pair<int, int>;  // the state and the room
  Mask mask(words());
  work += walk_characters(
      *this, Place(state, room),
      [&](const Place& place) { return dfa.first_allowed(place.first, 0x80, place.second) != kCharacterEnd; },
      [&](Place& place, char32_t c, TokenId token) {
        place.first = dfa.next(place.first, c);
        const bool alive = place.first != Dfa::kDead && dfa.shortest(place.first) <= --place.second;
        if (alive && token >= 0) set_token(mask, token, true);
        return alive;
      });
  return mask;
}

std::optional<TokenGroups> TokenGroups::make(const TokenIndex& tokens, const Dfa& dfa) {
  if (dfa.columns() > kMostColumnsForGroups) return std::nullopt;
  TokenGroups made;
  made.groups_.emplace_back();
  made.mask_.resize(tokens.words());
  std::vector<std::array<int, kMostColumnsForGroups>> children(1);
  const auto any_state = [&](auto holds) { return std::ranges::any_of(std::views::iota(0, dfa.states()), holds); };
  const bool takes_wide =
      any_state([&](int state) { return dfa.first_allowed(state, 0x80, kUnlimited) != kCharacterEnd; });
  std::array<std::optional<bool>, kMostColumnsForGroups> is_used;
  const auto step = [&](int& group, char32_t c, TokenId token) {
    const int column = dfa.column(c);
    if (column < 0 || children.size() > kMostGroups) return false;
    if (!is_used[column]) is_used[column] = any_state([&](int state) { return dfa.next(state, c) != Dfa::kDead; });
    if (!*is_used[column]) return false;
    if (children[group][column] == 0) {
      children[group][column] = static_cast<int>(children.size());
      children.emplace_back();
      made.groups_.push_back({.parent = group, .length = made.groups_[group].length + 1, .last = c});
    }
    group = children[group][column];
    if (token >= 0) made.groups_[group].tokens.push_back(token);
    return true;
  };
  made.work_ = walk_characters(tokens, 0, [&](int) { return takes_wide; }, step);
  return children.size() > kMostGroups ? std::nullopt : std::optional(std::move(made));
}

// Few groups change from one state to the next, so the last mask is only corrected.
const Mask& TokenGroups::within(int room, const Dfa& dfa, int state) {
  std::vector<int> states(groups_.size(), state);
  for (std::size_t i = 1; i < groups_.size(); ++i) {
    Group& group = groups_[i];
    states[i] = states[group.parent] == Dfa::kDead ? Dfa::kDead : dfa.next(states[group.parent], group.last);
    const bool allowed = states[i] != Dfa::kDead && dfa.shortest(states[i]) <= room - group.length;
    if (std::exchange(group.allowed, allowed) == allowed) continue;
    for (const TokenId token : group.tokens) set_token(mask_, token, allowed);
  }
  return mask_;
}

}  // namespace outrider::grammar
