// What the gate/up and down kernels of a tree step share. They read each chosen expert once for every 8 of its rows.
// Each has two variants with the same bits. The half-occupancy one suits few rows, since with PDL the next kernel can
// start beside it. The full-occupancy one has the registers to load its inputs ahead, and to run generic codecs.
#pragma once

#include "ops/cuda/experts/fp4_mma.cuh"
#include "ops/cuda/experts/int8_mma.cuh"
#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/runtime/context.h"
#include "ops/offload/cpu_job.h"

namespace outrider::ops::cuda {

// The same rows as FP16, for float weights, and as 8-bit quants, for quantised ones.
struct ExpertInput {
  Operand halves;
  QuantSlab* quants;
};

struct ExpertArguments {
  const StepData* step;
  RoutingLayout routing;
  const float* logits;
  const Chosen* chosen;  // one for each choice; null if each block runs top-k itself
  Tiles gate, up, down, shared_down;
  SlotTable gate_slots, up_slots, down_slots;
  CpuJobLink cpu_jobs;
  HostWait host_wait;
  std::uint32_t stamp;  // see pass_on_routing()
  ExpertInput input;
  const float* deferred_scales;
  ExpertInput hidden;  // a row for each choice
  Operand shared_hidden;
  Residual residual;
  float* out;              // see Experts::out
  float* spilled_results;  // null if they fit in shared memory
  int places;              // the most rows of a group, at least 2
  int lists_offset;
  RingLayout ring;
  // DRAM is idle during routing, so the gate/up kernel prefetches later weights into L2.
  RangePrefetch next_ranges;  // half-occupancy: the next layer's first matrices
  int likely_experts;         // full-occupancy: many rows choose most experts, and so many of the first are prefetched
};

OUTRIDER_DEVICE std::uint32_t acquire(const std::uint32_t& word) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

OUTRIDER_DEVICE void release(const std::uint32_t& word, std::uint32_t value) {
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(&word), "r"(value) : "memory");
}

// The down kernel reads the router's results while gate/up still runs, and CUDA promises a kernel nothing before its
// own pdl_wait(). So gate/up, which has waited, passes them on by a release that each block of down acquires.
OUTRIDER_DEVICE void pass_on_routing(const ExpertArguments& a, int block) {
  if (block_index() == block && thread_index() == 0) release(a.step->counts.stamp, a.stamp);
}

// A barrier of the block must follow.
OUTRIDER_DEVICE void await_routing(const ExpertArguments& a) {
  while (thread_index() == thread_count() - 1 && acquire(a.step->counts.stamp) != a.stamp) {
  }
}

template <bool HalfOccupancy>
OUTRIDER_DEVICE bool chooses_for_itself(const ExpertArguments& a) {
  return HalfOccupancy || a.chosen == nullptr;
}

// Returns the number of groups.
template <bool HalfOccupancy>
OUTRIDER_DEVICE int group_rows(const ExpertArguments& a, const Routing& routing, int rows, bool weighed) {
  return chooses_for_itself<HalfOccupancy>(a) ? routing.route(a.logits, rows) : routing.adopt(a.chosen, rows, weighed);
}

// Gives a ChunkStream one slice of each of `count` tiles in turn.
template <class TileOf>
class SlicedTiles {
 public:
  OUTRIDER_DEVICE SlicedTiles(const Tiles& weights, Slice slice, int count, TileOf tile_of)
      : weights_(weights), tile_of_(tile_of), slice_(slice), count_(slice.empty() ? 0 : count), chunk_(slice.first()) {}

  OUTRIDER_DEVICE bool done() const { return item_ >= count_; }
  OUTRIDER_DEVICE int tile_bytes() const { return weights_.tile_bytes(); }

  OUTRIDER_DEVICE const std::byte* next() {
    if (chunk_ == slice_.first()) tile_ = weights_.tile(tile_of_(item_));
    const std::byte* address = tile_ + chunk_ * weights_.chunk_size;
    chunk_ = slice_.after(chunk_);
    if (chunk_ >= slice_.end) {
      chunk_ = slice_.first();
      ++item_;
    }
    return address;
  }

 private:
  const Tiles& weights_;
  TileOf tile_of_;
  Slice slice_;
  int count_;
  int chunk_;
  int item_ = 0;
  const std::byte* tile_ = nullptr;
};

// The entry that this lane writes in a half-occupancy warp's chunk list, as far as it is known before routing.
struct Entry {
  int item;
  int chunk;

  OUTRIDER_DEVICE explicit Entry(Slice slice) {
    const int length = slice.length();
    item = length > 0 && lane_index() < kListedChunks ? lane_index() / length : INT_MAX;
    chunk = slice.chunk(lane_index() % max(length, 1));
  }
};

// Gives the source of a ChunkStream for `count` items. tile_of(item) is a tile's number in the whole stack of experts.
template <bool HalfOccupancy>
OUTRIDER_DEVICE auto chunks_of(const ExpertArguments& a, const Tiles& weights, int warp, Slice slice, Entry entry,
                               int count, auto tile_of) {
  if constexpr (HalfOccupancy) {
    const int list = a.lists_offset + warp * kListBytes;
    __syncwarp();
    at<int>(dynamic_shared() + list + 4 * lane_index()) =
        entry.item < count ? (tile_of(entry.item) * weights.chunks + entry.chunk) * (weights.chunk_size / 16) : -1;
    __syncwarp();
    return ChunkList(list, weights.data);
  } else {
    return SlicedTiles(weights, slice, count, tile_of);
  }
}

// A group's first four members are the even rows of an MMA's B operand. Most groups have no more, and skip the odd
// ones.
inline constexpr int kEvenPlaces = kGroupRows / 2;

// The place in its group of the row that this lane loads.
OUTRIDER_DEVICE int input_place() { return lane_index() / 8 + lane_index() / 4 % 2 * kEvenPlaces; }

// Calls use(place, first, second) with this lane's results for columns lane / 4 and lane / 4 + 8 of the tile.
template <bool Single>
OUTRIDER_DEVICE void for_each_place(const Sums& sums, int lane, auto&& use) {
  use(lane % 4, sums[0], sums[2]);
  if constexpr (!Single) use(lane % 4 + kEvenPlaces, sums[1], sums[3]);
}

// The main loop. It multiplies `count` items of a stream with the rows that row_of(item, place) gives, and hands
// each result to finish(item, sums). has_member(item, place) says whether the group has a row in that place.
template <bool Quantised, bool HalfOccupancy, class Stream>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): an instance keeps only some of the branches.
OUTRIDER_DEVICE void multiply_items(Stream& stream, Slice slice, int count, const ExpertInput& input, auto&& row_of,
                                    auto&& has_member, auto&& finish) {
  constexpr WeightType kType = Stream::kType;
  const auto load = [&](int row, int chunk) {
    if constexpr (Quantised) {
      return load_quants<kType>(input.quants + row * quant_stride(input.halves.width), chunk);
    } else {
      return lane_part(operand_row(input.halves, row));
    }
  };
  const auto is_crowded = [&](int item) { return has_member(item, kEvenPlaces); };
  constexpr bool kPairs = Quantised && kType == WeightType::NVFP4;
  const auto own_row = [&](int item) {
    return row_of(item, kPairs && !is_crowded(item) ? lane_index() / 8 : input_place());
  };
  if (count <= 0) return;
  int row = own_row(0);
  auto next = load(row, slice.empty() ? 0 : slice.first());
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    std::array<Sums, Stream::kHeight> sums{};
    if constexpr (HalfOccupancy) row = own_row(item);
#pragma unroll 1
    for (int chunk = slice.first(); chunk < slice.end; chunk = slice.after(chunk)) {
      const auto inputs = HalfOccupancy ? load(row, chunk) : next;
      if constexpr (!HalfOccupancy) {
        const bool last = slice.after(chunk) >= slice.end;
        if (last) row = own_row(min(item + 1, count - 1));
        next = load(row, last ? slice.first() : slice.after(chunk));
      }
      const std::byte* weights = stream.wait();
      if constexpr (Quantised && needs_all_types(kType, kQuickExpertType)) {
        multiply_quantised<true>(sums, weights, inputs);  // these types are too many to compile twice
      } else if constexpr (kPairs) {
        if (!has_member(item, 1)) {
          multiply_fp4<true>(sums, weights, inputs);
        } else {
          is_crowded(item) ? multiply_quantised<true>(sums, weights, inputs)
                           : multiply_fp4<false>(sums, weights, inputs);
        }
      } else if constexpr (Quantised) {
        is_crowded(item) ? multiply_quantised<true>(sums, weights, inputs)
                         : multiply_quantised<false>(sums, weights, inputs);
      } else {
#pragma unroll
        for (int i = 0; i < Stream::kHeight; ++i) {
          std::array<Sums, 1> one{sums[i]};
          multiply_halves<kType, Chains::Two>(one, weights + i * chunk_bytes(kType), [&](int /*group*/, int block) {
            return load_block<kType>(inputs, chunk, block);
          });
          sums[i] = one[0];
        }
      }
      stream.release();
    }
    finish(item, sums);
  }
}

// Gives the plan's grid, and copies its layout to the arguments.
inline Grid lay_out(const ExpertLaunch& plan, ExpertArguments& a) {
  a.places = plan.places;
  a.lists_offset = plan.lists_offset;
  a.ring = plan.ring;
  return {dim3(plan.blocks), plan.warps * kWarp, plan.shared_bytes(),
          plan.half_occupancy ? Footprint::Half : Footprint::Any};
}

void launch_gate_up(Context& context, ExpertArguments a, const ExpertLaunch& plan);
void launch_down(Context& context, ExpertArguments a, const ExpertLaunch& plan);

}  // namespace outrider::ops::cuda
