// The host's part of the expert cache's policy. Between steps it fills a row of slots that pages have given back, and
// it exchanges the experts of layers that the GPU cannot fetch from. Each function takes one layer's states.
#pragma once

#include <optional>
#include <span>

#include "ops/offload/cache_policy.h"

namespace outrider::ops {

struct Refill {
  int expert = 0;
  int slot = 0;
  int loser = -1;  // the expert that has the slot
  float gain = 0;  // in score, over the loser
};

// The highest-scoring expert that has no slot. There must be one.
inline int best_missing(std::span<const ExpertState> states) {
  int best = -1;
  for (int expert = 0; expert < std::ssize(states); ++expert) {
    if (states[expert].slot == kNoSlot && (best < 0 || states[expert].score > states[best].score)) best = expert;
  }
  return best;
}

// The exchange that gains most, unless that could be chance. The first `for_good` experts keep their slots.
inline std::optional<Refill> best_exchange(std::span<const ExpertState> states, int for_good) {
  float total = 0;
  const ExpertState* worst = nullptr;
  for (int expert = 0; expert < std::ssize(states); ++expert) {
    const ExpertState& state = states[expert];
    total += state.score;
    if (expert >= for_good && state.slot != kNoSlot && (worst == nullptr || state.score < worst->score)) worst = &state;
  }
  const int best = best_missing(states);
  if (worst == nullptr || best < 0) return std::nullopt;
  const float gain = states[best].score - worst->score;
  const float mean = total / static_cast<float>(states.size());
  const auto loser = static_cast<int>(worst - states.data());
  return gain > mean ? std::optional(Refill{best, worst->slot, loser, gain}) : std::nullopt;
}

// Steps and pages may have changed the slots since the exchange was proposed.
inline bool still_applies(const Refill& refill, std::span<const ExpertState> states) {
  return states[refill.loser].slot == refill.slot && states[refill.expert].slot == kNoSlot;
}

// Takes the slots from `first` up to `end` from the experts that have them.
inline void empty_slots(std::span<ExpertState> states, int first, int end) {
  for (ExpertState& state : states) {
    if (state.slot >= first && state.slot < end) state.slot = kNoSlot;
  }
}

}  // namespace outrider::ops
