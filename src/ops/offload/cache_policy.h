// Which of a layer's experts a GPU keeps. It is written for one thread for each expert, and also runs on the host.
//
// A layer has `kept` slots of its own. The slots numbered from there on are for guests, which stay for one step.
// An expert's score is the share of recent rows that chose it. One that had to be fetched takes the slot of the
// lowest-scoring expert that the step does not need, if its own score is higher. The CPU may take a share of the
// misses, and these are not fetched: first those that it was told to expect, then the lowest-scoring ones.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "ops/experts.h"
#include "ops/portable.h"

namespace outrider::ops {

inline constexpr int kNoSlot = -1;

struct ExpertState {
  float score;
  int slot;  // one of the layer's own, or kNoSlot
};

// Who has begun to read a missing expert, on a guess. The later ones here are the first to be fetched.
enum class HeadStart : std::uint8_t { Cpu, None, Bus, MostlyStaged };

// The experts that a layer will probably miss. While the GPU works on what comes before them, the bus stages some in
// the GPU's memory and the CPU warms its caches with others.
struct Prediction {
  static constexpr int kMostStaged = 3;
  static constexpr int kMostWarmed = 5;

  int layer;
  int staged_count;
  int warmed_count;
  std::array<int, kMostStaged> staged;
  std::array<int, kMostWarmed> warmed;

  // The likeliest first. Neither side gets far down its list, so both must have some of the best.
  OUTRIDER_PORTABLE bool add(int expert, bool cpu_helps) {
    if (staged_count < kMostStaged && (!cpu_helps || warmed_count >= 2 * staged_count)) {
      staged[staged_count++] = expert;
    } else if (cpu_helps && warmed_count < kMostWarmed) {
      warmed[warmed_count++] = expert;
    } else {
      return false;
    }
    return true;
  }
};

// How many of a layer's misses cross the bus, given that `staged` experts' worth of them is across already.
OUTRIDER_PORTABLE int fetched_among(int misses, float cpu_share, float staged, int least) {
  const int fetched = misses - static_cast<int>((static_cast<float>(misses + 1) - staged) * cpu_share);
  return fetched > least ? fetched : (misses > least ? least : misses);
}

inline constexpr float kFirstCpuShare = 0.5F;
inline constexpr float kCpuShareStep = 1.0F / 512;

// The share settles where the GPU waits for the CPU about two times in three: the bus has guesses to stage
// meanwhile. `polls` is how often it looked in vain.
OUTRIDER_PORTABLE float share_after_cpu_job(float cpu_share, int polls) {
  constexpr int kLongWait = 32;
  constexpr int kMostSteps = 64;
  const int steps = polls == 0 ? 2 : -(polls < kLongWait * kMostSteps ? 1 + polls / kLongWait : kMostSteps);
  const float share = cpu_share + static_cast<float>(steps) * kCpuShareStep;
  return share < 0 ? 0 : (share < 1 ? share : 1);
}

// A CPU that was too slow to be given anything is tried again now and then.
OUTRIDER_PORTABLE float share_after_no_cpu_job(float cpu_share) {
  return cpu_share < kFirstCpuShare ? cpu_share + kCpuShareStep / 32 : cpu_share;
}

// One layer's turn in one step. The caller fills `states` and `choices`, calls rate() for every expert, then sort() for
// every expert, and then place() for each rank that is to be fetched. The misses have the first ranks.
struct CachePlan {
  std::array<ExpertState, kMaxExperts> states;
  std::array<int, kMaxExperts> choices;  // how many rows chose each
  std::array<int, kMaxExperts> slots;    // where each chosen expert is for this step; kNoSlot if it is left to the CPU

  // Returns whether it is a miss.
  OUTRIDER_PORTABLE bool rate(int expert, int rows, HeadStart start = HeadStart::None) {
    constexpr int kRememberedRows = 64;
    // A long prompt counts for no more than this, so that it cannot wipe out what decoding has shown.
    constexpr int kMostRows = kRememberedRows / 2;
    const float weight = static_cast<float>(rows < kMostRows ? rows : kMostRows) / kRememberedRows;
    const float share = choices[expert] < rows ? static_cast<float>(choices[expert]) / static_cast<float>(rows) : 1.0F;
    ExpertState& state = states[expert];
    state.score += weight * (share - state.score);
    const bool chosen = choices[expert] > 0;
    const Key missing = kMissing + static_cast<Key>(start) * kOther;
    const Key standing = state.slot == kNoSlot ? (chosen ? missing : kOther) : (chosen ? kOther : kIdle);
    keys_[expert] = standing | (std::bit_cast<Key>(state.score) >> 1 & kScoreBits) | expert;
    slots[expert] = state.slot;
    return standing >= kMissing;
  }

  OUTRIDER_PORTABLE void sort(int expert, int experts) {
    const Key own = keys_[expert];
    int rank = 0;
    for (int other = 0; other < experts; ++other) rank += keys_[other] > own ? 1 : 0;
    order_[rank] = own;
  }

  // The first of the missing meets the worst of the idle, the second the second worst, and so on.
  OUTRIDER_PORTABLE void place(int rank, int experts, int kept) {
    const Key own = order_[rank];
    const int expert = ranked(rank);
    const int rival = ranked(experts - 1 - rank);
    const Key rivals = order_[experts - 1 - rank];
    if (rivals < kOther && (rivals & kScoreBits) < (own & kScoreBits)) {
      slots[expert] = states[expert].slot = states[rival].slot;
      states[rival].slot = kNoSlot;
    } else {
      slots[expert] = kept + rank;
    }
  }

  [[nodiscard]] OUTRIDER_PORTABLE int ranked(int rank) const { return static_cast<int>(order_[rank] & kIndexBits); }

 private:
  // Three bits of standing, a score from 0 to 1 without its last bits, and the expert's index.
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
