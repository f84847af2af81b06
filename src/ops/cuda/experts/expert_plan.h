// The launch plans of a tree step's gate/up and down kernels: their variants, grids and shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/cuda/primitives/ring_layout.h"
#include "ops/experts.h"
#include "ops/sum_order.h"

namespace outrider::ops::cuda {

inline constexpr int kListedChunks = kWarp - 1;  // a lane writes each entry of a half-occupancy warp's list
inline constexpr int kListBytes = 4 * (kListedChunks + 1);
inline constexpr int kRoles = 2 * kExpertSplits;  // of the gate/up kernel's warps
// Its partial sums of one row of a group are [matrix][split][column], with padding against bank conflicts.
inline constexpr int kPlaceFloats = kRoles * kInputBlock + 8;

// Where a block sorts the step's choices (routing.cuh), as offsets into its shared memory.
struct RoutingLayout {
  int experts, active, words, max_groups;
  std::uint32_t row_of_choice;  // 2^32 / (active + 1), rounded up
  int masks = kBarrierBytes;
  int members, chosen, offsets, owners, totals;
  int weights;  // it comes last, since the gate/up kernel does not use it and needs the room on a small card
  int end;

  RoutingLayout(int rows, int expert_count, int active_count)
      : experts(expert_count),
        active(active_count),
        words(ceil_div(rows, kWarp)),
        max_groups(std::min(rows * active, experts + rows * active / kGroupRows)),
        row_of_choice(UINT32_MAX / (active + 1) + 1),
        members(masks + 4 * words * experts),
        chosen(members + 2 * kGroupRows * max_groups),
        offsets(chosen + 2 * rows * (active + 1)),
        owners(offsets + 2 * experts),
        totals(owners + 2 * max_groups),
        weights(round_up(totals + 2 * kMaxExperts / kWarp, 128)),
        end(round_up(weights + 4 * rows * (active + 1), 128)) {}
};

struct ExpertLaunch {
  bool generic = false;  // the instance with every codec
  bool half_occupancy = false;
  int blocks = 0;
  int warps = 0;
  int places = 0;         // gate/up: the most rows of a group, at least 2
  int spilled_bytes = 0;  // down: a block's results, unless they fit in shared memory
  int lists_offset = 0;
  RingLayout ring;

  [[nodiscard]] int shared_bytes() const { return ring.offset + warps * ring.bytes; }
};

// Each takes its half-occupancy variant up to the operator's crossover, if the chunk lists fit. They throw
// TooLittleSharedMemory.
ExpertLaunch plan_gate_up(const Card& card, const Experts& op, int rows);
ExpertLaunch plan_down(const Card& card, const Experts& op, int rows);

// The largest bucket of rows, up to `limit`, for which both kernels fit the card.
int most_expert_rows(const Card& card, const Experts& op, int limit);

}  // namespace outrider::ops::cuda
