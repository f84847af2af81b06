#include "chat/grammar/gbnf_matcher.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "chat/grammar/gbnf_reader.h"

namespace outrider::grammar {
namespace {

using Items = GbnfReader::Items;
using State = GbnfReader::State;

constexpr std::size_t kHistory = 40;
constexpr std::size_t kKeptMasks = 32;

// The bytes of a character that have been read.
struct PartialCharacter {
  char32_t bits = 0;
  std::uint8_t due = 0;
  std::uint8_t length = 0;

  // Returns false if the byte cannot come here in UTF-8.
  bool feed(char byte) {
    const auto code = static_cast<unsigned char>(byte);
    const int ones = std::countl_one(code);
    if (due > 0) {
      bits = (bits << 6U) | (code & 0x3FU);
      return ones == 1 && (--due > 0 || bits >= least());
    }
    bits = code & (0x7FU >> ones);
    due = std::max(ones, 1) - 1;
    length = due + 1;
    return ones != 1 && ones <= 4;
  }
  // A character has only its shortest spelling.
  [[nodiscard]] char32_t least() const { return std::array<char32_t, 4>{0, 0x80, 0x800, 0x10000}[length - 1]; }
  [[nodiscard]] char32_t first() const { return std::max<char32_t>(least(), bits << (6U * due)); }
  [[nodiscard]] char32_t last() const { return ((bits + 1) << (6U * due)) - 1; }
};

// Ranges of characters within which no set of the grammar begins or ends.
class Columns {
 public:
  explicit Columns(const ContextFreeGrammar& grammar) {
    for (const CharacterSet& set : grammar.sets) edges_.insert(edges_.end(), set.edges().begin(), set.edges().end());
    std::ranges::sort(edges_);
    edges_.erase(std::ranges::unique(edges_).begin(), edges_.end());
    for (char32_t c = 0; c < ascii_.size(); ++c) ascii_[c] = search(c);
  }

  [[nodiscard]] std::size_t count() const { return edges_.size() + 1; }
  [[nodiscard]] std::size_t of(char32_t c) const { return c < ascii_.size() ? ascii_[c] : search(c); }

 private:
  [[nodiscard]] std::size_t search(char32_t c) const { return std::ranges::upper_bound(edges_, c) - edges_.begin(); }

  std::vector<char32_t> edges_;
  std::array<std::size_t, 128> ascii_{};
};

// The part of the grammar's automaton that one mask needs. Most of the vocabulary then costs one look-up a character.
class LazyDfa {
 public:
  static constexpr int kDead = -1;

  // It begins in state 0.
  LazyDfa(GbnfReader& reader, const Columns& columns, const State& first) : reader_(reader), columns_(columns) {
    add(first);
  }

  int next(int state, char32_t c) {
    const std::size_t place = (state * columns_.count()) + columns_.of(c);
    if (next_[place] != kUnknown) return next_[place];
    Items items = reader_.take(states_[state], c);
    if (items.empty()) return next_[place] = kDead;
    reader_.work().add(40);
    const auto [found, fresh] = numbers_.try_emplace(std::move(items), static_cast<int>(states_.size()));
    if (fresh) add(reader_.settle(found->first));
    return next_[place] = found->second;
  }

  [[nodiscard]] bool takes_wide(int state) const { return takes_wide_[state]; }
  [[nodiscard]] const State& state(int number) const { return states_[number]; }

 private:
  static constexpr int kUnknown = -2;

  void add(State state) {
    reader_.work().add(static_cast<std::int64_t>(columns_.count() / 2));
    takes_wide_.push_back(reader_.takes_any(state, 0x80, kCharacterEnd));
    states_.push_back(std::move(state));
    next_.resize(states_.size() * columns_.count(), kUnknown);
  }

  GbnfReader& reader_;
  const Columns& columns_;
  std::vector<State> states_;
  std::vector<bool> takes_wide_;
  std::vector<int> next_;
  std::map<Items, int> numbers_;
};

class GbnfMatcher final : public TokenMatcher {
 public:
  GbnfMatcher(std::shared_ptr<const ContextFreeGrammar> grammar, std::shared_ptr<const TokenIndex> tokens)
      : grammar_(std::move(grammar)), tokens_(std::move(tokens)), columns_(*grammar_), reader_(*grammar_) {
    reader_.work() = {.limit = kMaxWork};
    State first = reader_.settle(reader_.start());
    history_.push_back({.state = std::move(first), .stacks = reader_.stacks()});
  }

  void fill_mask(std::span<std::uint32_t> mask) override {
    const Place& place = resume();
    auto kept = std::ranges::find_if(masks_, [&](const KeptMask& other) {
      return other.place.state.takers == place.state.takers && other.place.partial.due == 0 && place.partial.due == 0;
    });
    KeptMask latest = kept != masks_.end() ? std::move(*kept) : KeptMask{place, make_mask(place)};
    if (kept != masks_.end()) masks_.erase(kept);
    if (masks_.size() == kKeptMasks) masks_.pop_front();
    const Mask& made = masks_.emplace_back(std::move(latest)).mask;
    const std::size_t words = std::min(made.size(), mask.size());
    std::copy_n(made.begin(), words, mask.begin());
    std::ranges::fill(mask.subspan(words), 0);
  }

  bool accept(TokenId token) override {
    const std::string_view bytes = tokens_->bytes(token);
    if (bytes.empty() || std::ranges::count(tokens_->markup(), token) > 0) return false;
    Place place = resume();
    for (const char byte : bytes) {
      if (!place.partial.feed(byte)) return false;
      if (place.partial.due > 0) continue;
      Items items = reader_.take(place.state, place.partial.bits);
      if (items.empty()) return false;
      place.state = reader_.settle(std::move(items));
    }
    if (!may_finish(place.state, place.partial)) return false;
    place.stacks = reader_.stacks();
    if (history_.size() == kHistory) history_.pop_front();
    history_.push_back(std::move(place));
    return true;
  }

  void undo() override {
    if (history_.size() > 1) history_.pop_back();
    std::erase_if(masks_, [&](const KeptMask& kept) { return kept.place.stacks > history_.back().stacks; });
  }

  bool may_end() override { return history_.back().state.may_end && history_.back().partial.due == 0; }

 private:
  struct Place {
    State state;
    PartialCharacter partial;
    std::size_t stacks = 0;  // that the reader had on coming here
  };
  struct KeptMask {
    Place place;
    Mask mask;
  };

  // Drops what masks, refused tokens and drafts have left in the reader.
  const Place& resume() {
    reader_.forget_stacks(history_.back().stacks);
    reader_.work() = {.limit = kMaxWork};
    return history_.back();
  }

  bool may_finish(const State& state, const PartialCharacter& partial) {
    return partial.due == 0 || reader_.takes_any(state, partial.first(), partial.last());
  }

  Mask make_mask(const Place& from) {
    struct Level {
      int state = 0;
      PartialCharacter partial;
    };
    LazyDfa dfa(reader_, columns_, from.state);
    const Trie& trie = tokens_->all();
    std::vector<Level> levels(tokens_->longest() + 1, {.partial = from.partial});
    Mask mask(tokens_->words());
    for (int at = 1; at < std::ssize(trie);) {
      const TrieNode& node = trie[at];
      Level level = levels[node.depth - 1];
      bool alive = level.partial.feed(node.byte);
      if (alive && level.partial.due == 0) level.state = dfa.next(level.state, level.partial.bits);
      alive = alive && level.state != LazyDfa::kDead && (level.partial.due == 0 || dfa.takes_wide(level.state));
      if (alive && node.token >= 0 && may_finish(dfa.state(level.state), level.partial)) {
        set_token(mask, node.token, true);
      }
      levels[node.depth] = level;
      at = alive ? at + 1 : node.end;
    }
    // The reply parser would take markup for what it is.
    for (const TokenId token : tokens_->markup()) set_token(mask, token, false);
    return mask;
  }

  std::shared_ptr<const ContextFreeGrammar> grammar_;
  std::shared_ptr<const TokenIndex> tokens_;
  Columns columns_;
  GbnfReader reader_;
  std::deque<Place> history_;
  std::deque<KeptMask> masks_;  // the one used last is at the back
};

}  // namespace

std::unique_ptr<TokenMatcher> make_gbnf_matcher(std::shared_ptr<const ContextFreeGrammar> grammar,
                                                std::shared_ptr<const TokenIndex> tokens) {
  return std::make_unique<GbnfMatcher>(std::move(grammar), std::move(tokens));
}

}  // namespace outrider::grammar
