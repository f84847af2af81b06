// The expert cache's policy: which of a layer's routed experts the GPU keeps. A kernel runs it with one thread for each
// expert, and tests run it on the host.
//
// A slot is a place for one expert on the GPU. A layer has `kept` slots of its own, and those numbered from there on
// are temporary: they hold an expert for one layer of one step. An expert's score is the share of recent rows that
// chose it. A miss that is fetched takes the slot of the lowest-scoring expert that the step does not need, if its own
// score is higher, and a temporary slot otherwise. The CPU computes a share of the misses, which are then not fetched:
// first those that were predicted for it, then the lowest-scoring ones.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "ops/experts.h"
#include "ops/portable.h"

namespace outrider::ops {

inline constexpr int kNoSlot = -1;
// With more rows a layer's misses take so long that predicting them gains nothing.
inline constexpr int kMostPredictedRows = 16;
// A prefill with this many choices for each expert needs nearly all of them, so they are sent before routing.
inline constexpr int kStreamedChoices = 64;

struct ExpertState {
  float score;
  int slot;  // one of the layer's own, or kNoSlot
};

// Who has begun to read a missing expert because it was predicted. Misses later in this list are fetched first.
enum class HeadStart : std::uint8_t { Cpu, None, Bus, MostlyStaged };

// The experts that a layer will probably miss. While the GPU runs the kernels before them, the prefetch kernel copies
// the `staged` ones to a staging buffer on the GPU, and the CPU reads the `warmed` ones into its caches.
struct Prediction {
  static constexpr int kMostStaged = 3;
  static constexpr int kMostWarmed = 5;

  int layer;
  int staged_count;
  int warmed_count;
  std::array<int, kMostStaged> staged;
  std::array<int, kMostWarmed> warmed;

  // Experts come likeliest first, and neither side gets far down its list, so both get some of the best. Returns false
  // once the lists are full.
  OUTRIDER_PORTABLE bool add(int expert, bool cpu_helps, bool bus_helps = true) {
    if (bus_helps && staged_count < kMostStaged && (!cpu_helps || warmed_count >= 2 * staged_count)) {
      staged[staged_count++] = expert;
    } else if (cpu_helps && warmed_count < kMostWarmed) {
      warmed[warmed_count++] = expert;
    } else {
      return false;
    }
    return true;
  }
};

// How many of a layer's misses cross the bus, given that `staged` experts' worth of their bytes is there already.
OUTRIDER_PORTABLE int fetched_among(int misses, float cpu_share, float staged, int least) {
  const int fetched = misses - static_cast<int>((static_cast<float>(misses + 1) - staged) * cpu_share);
  return fetched > least ? fetched : (misses > least ? least : misses);
}

inline constexpr float kFirstCpuShare = 0.5F;
inline constexpr float kCpuShareUnit = 1.0F / 512;

// The CPU's share of the misses settles where the GPU waits for it about two times in three, since the bus prefetches
// during that wait. `polls` is how often the GPU found the job unfinished.
OUTRIDER_PORTABLE float share_after_cpu_job(float cpu_share, int polls) {
  constexpr int kLongWait = 32;
  constexpr int kMostUnits = 64;
  const int units = polls == 0 ? 2 : -(polls < kLongWait * kMostUnits ? 1 + polls / kLongWait : kMostUnits);
  const float share = cpu_share + static_cast<float>(units) * kCpuShareUnit;
  return share < 0 ? 0 : (share < 1 ? share : 1);
}

// A CPU that was too slow to be given anything is tried again now and then.
OUTRIDER_PORTABLE float share_after_no_cpu_job(float cpu_share) {
  return cpu_share < kFirstCpuShare ? cpu_share + kCpuShareUnit / 32 : cpu_share;
}

// Where one layer's experts go in one step. The caller fills `states` and `choices`, calls rate() for every expert,
// then sort() for every expert, and then place() for each sorted position that is to be fetched. Misses sort first.
struct CachePlan {
  std::array<ExpertState, kMaxExperts> states;
  std::array<int, kMaxExperts> choices;  // how many rows chose each
  std::array<int, kMaxExperts> slots;    // where each chosen expert is for this step; kNoSlot if it is left to the CPU

  // Updates the expert's score, and returns whether it is a miss. The first `for_good` experts never lose their slots.
  OUTRIDER_PORTABLE bool rate(int expert, int rows, HeadStart start = HeadStart::None, int for_good = 0) {
    constexpr int kRememberedRows = 64;
    // A long prompt counts for no more than this, so that it cannot wipe out what decoding has shown.
    constexpr int kMostRows = kRememberedRows / 2;
    const float weight = static_cast<float>(rows < kMostRows ? rows : kMostRows) / kRememberedRows;
    const float share = choices[expert] < rows ? static_cast<float>(choices[expert]) / static_cast<float>(rows) : 1.0F;
    ExpertState& state = states[expert];
    state.score += weight * (share - state.score);
    const bool chosen = choices[expert] > 0;
    const Key missing = kMissing + static_cast<Key>(start) * kOther;
    const bool stays = chosen || expert < for_good;
    const Key standing = state.slot == kNoSlot ? (chosen ? missing : kOther) : (stays ? kOther : kIdle);
    keys_[expert] = standing | (std::bit_cast<Key>(state.score) >> 1 & kScoreBits) | expert;
    slots[expert] = state.slot;
    return standing >= kMissing;
  }

  OUTRIDER_PORTABLE void sort(int expert, int experts) {
    const Key own = keys_[expert];
    int position = 0;
    for (int other = 0; other < experts; ++other) position += keys_[other] > own ? 1 : 0;
    order_[position] = own;
  }

  // The first miss competes for the slot of the worst unused expert, the second for the second worst's, and so on.
  OUTRIDER_PORTABLE void place(int position, int experts, int kept) {
    const Key own = order_[position];
    const int expert = expert_at(position);
    const int rival = expert_at(experts - 1 - position);
    const Key rivals = order_[experts - 1 - position];
    if (rivals < kOther && (rivals & kScoreBits) < (own & kScoreBits)) {
      slots[expert] = states[expert].slot = states[rival].slot;
      states[rival].slot = kNoSlot;
    } else {
      slots[expert] = kept + position;
    }
  }

  [[nodiscard]] OUTRIDER_PORTABLE int expert_at(int position) const {
    return static_cast<int>(order_[position] & kIndexBits);
  }

 private:
  // A sort key has three bits for unused, missing or neither, the upper bits of the score, and the expert's index.
  using Key = std::uint32_t;
  static constexpr Key kIdle = 0;
  static constexpr Key kOther = 1U << 29;
  static constexpr Key kMissing = 2U << 29;
  static constexpr Key kIndexBits = kMaxExperts - 1;
  static constexpr Key kScoreBits = kOther - kMaxExperts;

  alignas(16) std::array<Key, kMaxExperts> keys_;
  std::array<Key, kMaxExperts> order_;  // the keys, highest first
};

}  // namespace outrider::ops
