#include "chat/grammar/dfa.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <unordered_map>

namespace outrider::grammar {

Dfa::Dfa(Source source, Budget& budget) : starts_(std::move(source.starts)) {
  starts_.insert(starts_.end(), {0, kSurrogates, kSurrogatesEnd});
  budget.allocate(sizeof(Dfa) + (8 * starts_.size()));
  budget.spend(16 * starts_.size());
  std::erase_if(starts_, [](char32_t c) { return c >= kCharacterEnd || (c > kSurrogates && c < kSurrogatesEnd); });
  std::ranges::sort(starts_);
  starts_.erase(std::ranges::unique(starts_).begin(), starts_.end());
  std::unordered_map<std::int64_t, int> numbers;
  std::vector<char32_t> samples;
  for (const char32_t start : starts_) {
    if (start == kSurrogates) {
      columns_.push_back(-1);
      continue;
    }
    const auto [place, fresh] = numbers.try_emplace(source.label(start), static_cast<int>(samples.size()));
    if (fresh) samples.push_back(start);
    columns_.push_back(place->second);
  }
  width_ = static_cast<int>(samples.size());

  numbers = {{source.first, 0}};
  std::vector<std::int64_t> names{source.first};
  std::vector<bool> accepting;
  for (std::size_t state = 0; state < names.size(); ++state) {
    if (state == kMaxStates) throw PatternError(fmt::format("where it needs more than {} states", kMaxStates));
    budget.allocate(4 * (samples.size() + 1));
    budget.spend(20 + (6 * samples.size()));
    accepting.push_back(source.accepts(names[state]));
    for (const char32_t sample : samples) {
      const std::int64_t name = source.next(names[state], sample);
      if (name < 0) {
        next_.push_back(kDead);
        continue;
      }
      const auto [place, fresh] = numbers.try_emplace(name, static_cast<int>(names.size()));
      if (fresh) names.push_back(name);
      next_.push_back(place->second);
    }
  }
  remove_dead_states(accepting);
  merge_columns();
  for (char32_t c = 0; c < ascii_.size(); ++c) ascii_[c] = column_of(c);
}

void Dfa::remove_dead_states(const std::vector<bool>& accepting) {
  const auto count = static_cast<int>(accepting.size());
  std::vector<std::vector<int>> sources(count);
  std::vector<int> distances(count, kDead);
  std::vector<int> reached;
  for (int state = 0; state < count; ++state) {
    for (int column = 0; column < width_; ++column) {
      const int target = next_[(state * width_) + column];
      if (target != kDead && (sources[target].empty() || sources[target].back() != state)) {
        sources[target].push_back(state);
      }
    }
    if (!accepting[state]) continue;
    distances[state] = 0;
    reached.push_back(state);
  }
  for (std::size_t i = 0; i < reached.size(); ++i) {
    farthest_ = distances[reached[i]];
    for (const int source : sources[reached[i]]) {
      if (distances[source] != kDead) continue;
      distances[source] = farthest_ + 1;
      reached.push_back(source);
    }
  }
  std::vector<int> numbers(count, kDead);
  for (int state = 0; state < count; ++state) {
    if (distances[state] == kDead) continue;
    numbers[state] = static_cast<int>(shortest_.size());
    shortest_.push_back(distances[state]);
  }
  for (int state = 0; state < count; ++state) {
    if (numbers[state] == kDead) continue;
    bool goes_on = false;
    for (int column = 0; column < width_; ++column) {
      const int target = next_[(state * width_) + column];
      const int renumbered = target == kDead ? kDead : numbers[target];
      next_[(numbers[state] * width_) + column] = renumbered;
      goes_on = goes_on || renumbered != kDead;
    }
    endless_ = endless_ && goes_on;
  }
}

// Few ranges make a lookup quick, and a mask looks up every character of the vocabulary.
void Dfa::merge_columns() {
  const std::size_t count = shortest_.size();
  std::map<std::vector<int>, int> distinct;
  std::vector<int> numbers;
  for (int column = 0; column < width_; ++column) {
    std::vector<int> targets(count);
    for (std::size_t state = 0; state < count; ++state) targets[state] = next_[(state * width_) + column];
    numbers.push_back(distinct.try_emplace(std::move(targets), static_cast<int>(distinct.size())).first->second);
  }
  width_ = static_cast<int>(distinct.size());
  next_ = std::vector<int>(count * width_);
  for (const auto& [targets, column] : distinct) {
    for (std::size_t state = 0; state < count; ++state) next_[(state * width_) + column] = targets[state];
  }
  std::size_t kept = 0;
  for (std::size_t range = 0; range < starts_.size(); ++range) {
    const int column = columns_[range] < 0 ? -1 : numbers[columns_[range]];
    if (kept > 0 && columns_[kept - 1] == column) continue;
    starts_[kept] = starts_[range];
    columns_[kept++] = column;
  }
  starts_.resize(kept);
  columns_.resize(kept);
}

Dfa Dfa::combine(const Dfa& a, const Dfa& b, bool (*keep)(bool, bool), Budget& budget) {
  // Each half of a name is a state plus one, so that a dead half is zero.
  constexpr std::int64_t kBase = kMaxStates + 1;
  const auto step = [](const Dfa& dfa, std::int64_t half, char32_t c) {
    return half == 0 ? 0 : dfa.next(static_cast<int>(half) - 1, c) + 1;
  };
  const auto accepts = [](const Dfa& dfa, std::int64_t half) { return half != 0 && dfa.shortest_[half - 1] == 0; };
  const bool needs_both = !keep(true, false) && !keep(false, true) && !keep(false, false);
  Source source{.starts = a.starts_,
                .label = [&](char32_t c) { return (std::int64_t{a.column_of(c)} * b.width_) + b.column_of(c); },
                .first = (a.empty() ? 0 : kBase) + (b.empty() ? 0 : 1),
                .next = [&](std::int64_t name, char32_t c) -> std::int64_t {
                  const int left = step(a, name / kBase, c);
                  const int right = step(b, name % kBase, c);
                  return needs_both && (left == 0 || right == 0) ? kDead : (left * kBase) + right;
                },
                .accepts = [&](std::int64_t name) { return keep(accepts(a, name / kBase), accepts(b, name % kBase)); }};
  source.starts.insert(source.starts.end(), b.starts_.begin(), b.starts_.end());
  return {std::move(source), budget};
}

Dfa Dfa::at_least(int length, Budget& budget) const {
  if (empty() || shortest_[0] >= length) return *this;
  // A name holds a state and the characters still owed. They are forgotten once every way on is long enough.
  return {{.starts = starts_,
           .label = [&](char32_t c) { return column_of(c); },
           .first = std::int64_t{length} * kMaxStates,
           .next = [&](std::int64_t name, char32_t c) -> std::int64_t {
             const int target = next(static_cast<int>(name % kMaxStates), c);
             if (target == kDead) return kDead;
             const std::int64_t owed = (name / kMaxStates) - 1;
             return (owed > shortest_[target] ? owed * kMaxStates : 0) + target;
           },
           .accepts = [&](std::int64_t name) { return name < kMaxStates && shortest_[name] == 0; }},
          budget};
}

int Dfa::column_of(char32_t c) const { return columns_[std::ranges::upper_bound(starts_, c) - starts_.begin() - 1]; }

char32_t Dfa::first_allowed(int state, char32_t from, int room) const {
  if (from >= kCharacterEnd) return kCharacterEnd;
  for (std::size_t range = std::ranges::upper_bound(starts_, from) - starts_.begin() - 1; range < starts_.size();
       ++range) {
    const int target = columns_[range] < 0 ? kDead : next_[(state * width_) + columns_[range]];
    if (target != kDead && shortest_[target] < room) return std::max(from, starts_[range]);
  }
  return kCharacterEnd;
}

bool Dfa::accepts(std::u32string_view text) const {
  int state = empty() ? kDead : 0;
  for (std::size_t at = 0; at < text.size() && state != kDead; ++at) state = next(state, text[at]);
  return state != kDead && shortest_[state] == 0;
}

}  // namespace outrider::grammar
