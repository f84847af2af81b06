#include "chat/grammar/matcher.h"

#include <algorithm>
#include <utility>

namespace outrider::grammar {
namespace {

constexpr std::size_t kHistory = 64;
constexpr std::size_t kKeptMasks = 8;

bool is_in_open_text(const Frame& frame) {
  return frame.rule != nullptr && !frame.rule->listed && frame.expected.empty() && frame.spelling.between_characters();
}

template <class Kept>
Kept& keep(std::deque<Kept>& kept, Kept newest) {
  if (kept.size() == kKeptMasks) kept.pop_front();
  return kept.emplace_back(std::move(newest));
}

}  // namespace

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, std::shared_ptr<const TokenIndex> tokens)
    : grammar_(std::move(grammar)), tokens_(std::move(tokens)), reader_(*grammar_), levels_(tokens_->longest() + 1) {
  restart();
}

void Matcher::push(Readings readings) {
  if (history_.size() == kHistory) history_.pop_front();
  history_.push_back(std::move(readings));
}

void Matcher::restart() { push({reader_.start()}); }

void Matcher::undo() {
  if (history_.size() > 1) history_.pop_back();
}

bool Matcher::may_end() {
  reader_.work() = {};
  return std::ranges::any_of(history_.back(), [&](const Frame& frame) { return reader_.may_end(frame); });
}

// Each reading takes the whole token by itself, as it does for a mask, so the limit on readings cannot part the two.
bool Matcher::accept(TokenId token) {
  const std::string_view bytes = tokens_->bytes(token);
  // In an answer, the reply parser would take markup for what it is.
  if (bytes.empty() || (grammar_->tools.empty() && std::ranges::count(tokens_->markup(), token) > 0)) return false;
  reader_.work() = {.limit = kMaxWork};
  Readings next;
  for (const Frame& frame : history_.back()) {
    if (next.size() == kMaxReadings || reader_.work().done > kEnoughWork) break;
    for (Frame& reading : reader_.read(frame, bytes)) {
      if (next.size() < kMaxReadings && std::ranges::find(next, reading) == next.end()) {
        next.push_back(std::move(reading));
      }
    }
  }
  if (next.empty()) return false;
  push(std::move(next));
  return true;
}

// Far from its limits, a string's length makes no difference to the next token, and its mask can be used again.
Readings Matcher::without_idle_counts() const {
  Readings readings = history_.back();
  for (Frame& frame : readings) {
    if (!is_in_open_text(frame)) continue;
    const TextRule& rule = *frame.rule;
    const int reach = tokens_->longest() + static_cast<int>(frame.end.held().size());
    int& length = frame.cursor.length;
    if (rule.most - length <= reach + (rule.dfa ? rule.dfa->farthest() : 0)) continue;
    length = std::min(length, rule.least);
    if (length < rule.least - reach && !rule.dfa) length = 0;
  }
  return readings;
}

void Matcher::fill_mask(std::span<std::uint32_t> mask) {
  Readings readings = without_idle_counts();
  auto kept = std::ranges::find(masks_, readings, &KeptMask::readings);
  if (kept == masks_.end()) {
    Mask made(tokens_->words());
    reader_.work() = {.limit = kMaxWork};
    for (const Frame& frame : readings) {
      if (reader_.work().done <= kEnoughWork) add_reading(frame, made);
    }
    if (grammar_->tools.empty()) {
      for (const TokenId token : tokens_->markup()) set_token(made, token, false);
    }
    keep(masks_, {.readings = std::move(readings), .mask = std::move(made)});
    kept = masks_.end() - 1;
  }
  const std::size_t words = std::min(kept->mask.size(), mask.size());
  std::copy_n(kept->mask.begin(), words, mask.begin());
  std::ranges::fill(mask.subspan(words), 0);
}

void Matcher::add_reading(const Frame& frame, Mask& mask) {
  TextCursor cursor;
  if (!is_in_open_text(frame) || !reader_.read_held_as_text(frame, cursor)) {
    return walk(tokens_->all(), 0, {&frame, 1}, mask);
  }
  const TokenIndex::Division& division = tokens_->division(frame.quote);
  Mask own = plain_tokens(*frame.rule, cursor);
  for (std::size_t i = 0; i < own.size(); ++i) own[i] &= division.plain[i];
  walk(division.others, 0, {&frame, 1}, own);
  // A plain token may also lead into a text that is ruled out, or go on with an ending that has begun.
  for (const std::u32string_view trap : reader_.scope_of(frame).traps(cursor)) {
    recheck(frame, to_utf8(trap.substr(cursor.text.size())), false, own);
  }
  if (const std::string& held = frame.end.held(); !held.empty()) {
    for (const ValueEndings::Ending& ending : frame.parent->tool->endings.beginning_with(held)) {
      recheck(frame, std::string_view(ending.text).substr(held.size()), true, own);
    }
  }
  for (std::size_t i = 0; i < own.size(); ++i) mask[i] |= own[i];
}

// The work counts whether or not the result was kept. Otherwise drafts could change a mask by what they left here.
const Mask& Matcher::plain_tokens(const TextRule& rule, const TextCursor& cursor) {
  const int room = rule.most - cursor.length;
  if (!rule.dfa) return tokens_->within(room);
  const auto known = std::ranges::find(groups_, rule.dfa.get(), &KeptGroups::dfa);
  KeptGroups& own =
      known != groups_.end() ? *known : keep(groups_, {rule.dfa.get(), TokenGroups::make(*tokens_, *rule.dfa)});
  if (own.groups) {
    reader_.work().add(own.groups->work());
    return own.groups->within(room, *rule.dfa, cursor.state);
  }
  const std::tuple place(rule.dfa.get(), cursor.state, std::min(room, tokens_->longest() + rule.dfa->farthest()));
  auto kept = std::ranges::find(plain_masks_, place, &KeptPlainTokens::place);
  if (kept == plain_masks_.end()) {
    KeptPlainTokens& made = keep(plain_masks_, {.place = place});
    made.mask = tokens_->within(room, *rule.dfa, cursor.state, made.work);
    kept = plain_masks_.end() - 1;
  }
  reader_.work().add(kept->work);
  return kept->mask;
}

void Matcher::walk(const Trie& trie, int node, std::span<const Frame> readings, Mask& mask) {
  for (int child = node + 1; child < trie[node].end; child = trie[child].end) {
    Readings& next = levels_[trie[child].depth];
    next.clear();
    for (const Frame& frame : readings) reader_.step(frame, trie[child].byte, next);
    if (next.empty()) continue;
    if (trie[child].token >= 0) set_token(mask, trie[child].token, true);
    walk(trie, child, next, mask);
  }
}

// Reads the tokens that `text` begins with, and with `also_longer` those that begin with it.
void Matcher::recheck(const Frame& frame, std::string_view text, bool also_longer, Mask& mask) {
  const Trie& trie = tokens_->all();
  for (int at = 1; at < std::ssize(trie);) {
    const TrieNode& node = trie[at];
    const bool on_path = node.depth <= text.size() ? node.byte == text[node.depth - 1] : also_longer;
    if (on_path && node.token >= 0)
      set_token(mask, node.token, !reader_.read(frame, tokens_->bytes(node.token)).empty());
    at = on_path ? at + 1 : node.end;
    reader_.work().add(1);
  }
}

}  // namespace outrider::grammar
