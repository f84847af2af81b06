// The router's top-k and softmax, and the sorting of a tree step's choices into groups of up to 8 rows that share an
// expert, which is the N of one MMA. Router logits are FP32 [rows, logit_stride(experts)].
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/cuda/experts/expert_plan.h"
#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/cuda/primitives/chunk_stream.cuh"
#include "ops/experts.h"

namespace outrider::ops::cuda {

// A row of router logits is followed by the shared expert's gate.
constexpr int logit_stride(int experts) { return round_up(experts + 1, 4); }

// The expert's index replaces a logit's last 9 bits, far below its rounding error, so one maximum finds both.
template <int PerLane>
OUTRIDER_DEVICE int choose_among(const float* logits, int experts, int active) {
  constexpr Word kIndexBits = kMaxExperts - 1;
  std::array<Word, PerLane> keys;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int expert = i * kWarp + lane_index();
    const Word key = ordered_key(logits[min(expert, experts - 1)]);
    keys[i] = expert < experts ? (key | kIndexBits) - expert : 0;
  }
  Word limit = kAllLanes;
  int chosen = 0;
#pragma unroll 1
  for (int k = 0; k < active; ++k) {
    Word gap = limit;  // keys above the limit wrap round to larger gaps
#pragma unroll
    for (const Word key : keys) gap = min(gap, limit - key);
    const Word best = limit - __reduce_min_sync(kAllLanes, gap);
    if (lane_index() == k) chosen = min(static_cast<int>(~best & kIndexBits), experts - 1);
    limit = best - 1;
  }
  return chosen;
}

// A whole warp calls this. Lane k gets the expert with the k-th largest logit.
OUTRIDER_DEVICE int choose_experts(const float* logits, int experts, int active) {
  constexpr int kUsual = 8;
  return experts <= kUsual * kWarp ? choose_among<kUsual>(logits, experts, active)
                                   : choose_among<kMaxExperts / kWarp>(logits, experts, active);
}

// Lane k gets the weight of that expert, and lane `active` that of the shared expert.
OUTRIDER_DEVICE float expert_weight(const float* logits, int experts, int active, int chosen) {
  const bool routed = lane_index() < active;
  const float logit = logits[routed ? chosen : experts];
  const float best = __shfl_sync(kAllLanes, logit, 0);
  const float share = routed ? expf(logit - best) : 0.0F;
  const float total = lane_sum(share);
  return routed ? share / total : sigmoid(logit);
}

struct alignas(8) Chosen {
  int expert;
  float weight;
};

// Every block of both expert kernels sorts the choices for itself, in shared memory. With few rows it also runs top-k,
// which saves a launch. A choice is numbered row * (active + 1) + k, and k = active is the shared expert.
class Routing {
 public:
  static constexpr std::uint16_t kNobody = 0xffff;

  // This may run before pdl_wait().
  OUTRIDER_DEVICE explicit Routing(const RoutingLayout& layout) : layout_(layout) {
#pragma unroll 1
    for (int i = thread_index(); i < layout.words * layout.experts; i += thread_count()) masks()[i] = 0;
#pragma unroll 1
    for (int i = thread_index(); i < layout.max_groups * kGroupRows; i += thread_count()) {
      numbers(layout.members)[i] = kNobody;
    }
    __syncthreads();
  }

  // Runs top-k and forms the groups. Returns their number.
  OUTRIDER_DEVICE int route(const float* logits, int rows) const {
    const int lane = lane_index();
    const int experts = layout_.experts;
    const int active = layout_.active;
#pragma unroll 1
    for (int row = warp_index(); row < rows; row += warp_count()) {
      const int expert = choose_experts(logits + row * logit_stride(experts), experts, active);
      if (lane >= active) continue;
      numbers(layout_.chosen)[choice(row, lane)] = expert;
      if (rows == 1) {
        numbers(layout_.owners)[lane] = expert;
        numbers(layout_.members)[lane * kGroupRows] = lane;
      } else {
        mark(expert, row);
      }
    }
    __syncthreads();
    return rows == 1 ? active : form_groups(rows);
  }

  // Does the same from choices that an earlier kernel made. It fills weights() only if `weighed`. A choice of
  // expert -1 is another rank's, and joins no group.
  OUTRIDER_DEVICE int adopt(const Chosen* choices, int rows, bool weighed) const {
#pragma unroll 2
    for (int i = thread_index(); i < choice(rows, 0); i += thread_count()) {
      const Chosen own = choices[i];
      const int row = row_of(i);
      numbers(layout_.chosen)[i] = own.expert;
      if (weighed) weights()[i] = own.weight;
      if (i != choice(row, layout_.active) && own.expert >= 0) mark(own.expert, row);
    }
    __syncthreads();
    return form_groups(rows);
  }

  // Fills weights() after route(). The block must pass a barrier before it reads them.
  OUTRIDER_DEVICE void weigh(const float* logits, int rows, int warp) const {
    const int lane = lane_index();
#pragma unroll 1
    for (int row = warp; row < rows; row += warp_count()) {
      const int expert = numbers(layout_.chosen)[choice(row, min(lane, layout_.active - 1))];
      const float weight =
          expert_weight(logits + row * logit_stride(layout_.experts), layout_.experts, layout_.active, expert);
      if (lane <= layout_.active) weights()[choice(row, lane)] = weight;
    }
  }

  struct Member {
    bool present;
    int row;
    int choice;
  };

  // An empty place reads as the group's first member, so that its pointers are valid.
  OUTRIDER_DEVICE Member member(int group, int place) const {
    const std::uint16_t* members = numbers(layout_.members) + group * kGroupRows;
    const bool present = members[place] != kNobody;
    const int packed = present ? members[place] : members[0];
    return {present, packed / kWarp, choice(packed / kWarp, packed % kWarp)};
  }

  OUTRIDER_DEVICE bool has_member(int group, int place) const {
    return numbers(layout_.members)[group * kGroupRows + place] != kNobody;
  }

  OUTRIDER_DEVICE int choice(int row, int k) const { return row * (layout_.active + 1) + k; }
  OUTRIDER_DEVICE int expert(int group) const { return numbers(layout_.owners)[group]; }
  OUTRIDER_DEVICE float* weights() const { return reinterpret_cast<float*>(dynamic_shared() + layout_.weights); }

 private:
  OUTRIDER_DEVICE Word* masks() const { return reinterpret_cast<Word*>(dynamic_shared() + layout_.masks); }
  OUTRIDER_DEVICE static std::uint16_t* numbers(int offset) {
    return reinterpret_cast<std::uint16_t*>(dynamic_shared() + offset);
  }

  OUTRIDER_DEVICE int row_of(int choice) const { return static_cast<int>(__umulhi(choice, layout_.row_of_choice)); }
  OUTRIDER_DEVICE void mark(int expert, int row) const {
    atomicOr(&masks()[row / kWarp * layout_.experts + expert], 1U << (row % kWarp));
  }

  OUTRIDER_DEVICE int rows_before(int expert, int row) const {
    int count = 0;
#pragma unroll 1
    for (int word = 0; word * kWarp < row; ++word) {
      const Word below = row >= (word + 1) * kWarp ? kAllLanes : (1U << (row % kWarp)) - 1;
      count += __popc(masks()[word * layout_.experts + expert] & below);
    }
    return count;
  }

  OUTRIDER_DEVICE int form_groups(int rows) const {
    const int lane = lane_index();
    const int experts = layout_.experts;
#pragma unroll 1
    for (int expert = thread_index(); expert < round_up(experts, kWarp); expert += thread_count()) {
      const int groups = expert < experts ? ceil_div(rows_before(expert, rows), kGroupRows) : 0;
      const int through = running_sum(groups);
      if (expert < experts) numbers(layout_.offsets)[expert] = through - groups;
      if (lane == kWarp - 1) numbers(layout_.totals)[expert / kWarp] = through;
    }
    __syncthreads();
    const int total = lane * kWarp < experts ? numbers(layout_.totals)[lane] : 0;
    const int before = running_sum(total) - total;
#pragma unroll 1
    for (int i = thread_index(); i < round_up(choice(rows, 0), kWarp); i += thread_count()) {
      const int row = row_of(i);
      const int k = i - choice(row, 0);
      const int chosen = row < rows && k < layout_.active ? numbers(layout_.chosen)[i] : kNobody;
      const bool routed = chosen != kNobody;
      const int expert = routed ? chosen : 0;
      const int first_group = __shfl_sync(kAllLanes, before, expert / kWarp) + numbers(layout_.offsets)[expert];
      if (!routed) continue;
      const int place = first_group * kGroupRows + rows_before(expert, row);
      numbers(layout_.members)[place] = row * kWarp + k;
      if (place % kGroupRows == 0) numbers(layout_.owners)[place / kGroupRows] = expert;
    }
    __syncthreads();
    return __reduce_add_sync(kAllLanes, total);
  }

  const RoutingLayout& layout_;
};

}  // namespace outrider::ops::cuda
