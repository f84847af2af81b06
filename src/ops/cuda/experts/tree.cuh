// What the two expert kernels of a tree step share. Each chosen expert is read once for every 8 of its rows.
//
// Both have two schedules with the same bits. The lean one takes half a multiprocessor with 16 warps, which suits few
// rows: the next kernel waits beside it. The wide one has the registers to load its inputs ahead, and an instance with
// the generic types.
#pragma once

#include "ops/cuda/experts/int8_mma.cuh"
#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/runtime/context.h"
#include "ops/offload/cpu_job.h"

namespace outrider::ops::cuda {

inline constexpr int kLeanChunks = kWarp - 1;  // of one warp, with a lane to list each
inline constexpr int kListBytes = 4 * (kLeanChunks + 1);

// Rows in both forms; a matrix takes the one that suits its type.
struct ExpertInput {
  Operand halves;
  QuantSlab* quants;
};

// Memory rests while the rows are routed, so the gate/up kernel asks the L2 cache for weights that come later.
struct Foresight {
  MainWeights next;    // lean: of the next layer's first products
  int next_bytes;      // of each of their tiles
  int pace;            // cycles for each KB
  int likely_experts;  // wide: so many rows choose most experts, and these first ones are read first
};

struct ExpertArguments {
  const StepData* step;
  Routing::Layout routing;
  const float* logits;
  const Chosen* chosen;  // by choice; null if each block chooses for itself
  Tiles gate, up, down, shared_down;
  SlotTable gate_slots, up_slots, down_slots;
  CpuJobLink cpu_jobs;
  ExpertInput input;
  const float* deferred_scales;
  ExpertInput hidden;  // by choice
  Operand shared_hidden;
  Residual residual;
  float* spilled_results;  // null if they fit in shared memory
  int places;              // the most rows of a group, at least 2
  int lists_offset;
  RingLayout ring;
  Foresight foresight;
};

template <bool Lean>
OUTRIDER_DEVICE bool chooses_for_itself(const ExpertArguments& a) {
  return Lean || a.chosen == nullptr;
}

// Returns the number of groups.
template <bool Lean>
OUTRIDER_DEVICE int group_rows(const ExpertArguments& a, const Routing& routing, int rows, bool weighed) {
  return chooses_for_itself<Lean>(a) ? routing.route(a.logits, rows) : routing.adopt(a.chosen, rows, weighed);
}

// One slice of each of `count` tiles in turn.
template <class TileOf>
class SlicedTiles {
 public:
  OUTRIDER_DEVICE SlicedTiles(const Tiles& weights, Slice slice, int count, TileOf tile_of)
      : weights_(weights), tile_of_(tile_of), slice_(slice), count_(slice.empty() ? 0 : count), chunk_(slice.first()) {}

  OUTRIDER_DEVICE bool done() const { return item_ >= count_; }
  OUTRIDER_DEVICE int tile_bytes() const { return weights_.tile_bytes(); }

  OUTRIDER_DEVICE const std::byte* next() {
    const std::byte* address = weights_.tile(tile_of_(item_)) + chunk_ * weights_.chunk_size;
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
};

// The chunk that this lane puts in a lean warp's list, as far as it is known before the routing.
struct Entry {
  int item;
  int chunk;

  OUTRIDER_DEVICE explicit Entry(Slice slice) {
    const int steps = slice.steps();
    item = steps > 0 && lane_index() < kLeanChunks ? lane_index() / steps : INT_MAX;
    chunk = slice.chunk(lane_index() % max(steps, 1));
  }
};

// The chunks of `count` items; tile_of(item) is the number of a tile in the whole stack.
template <bool Lean>
OUTRIDER_DEVICE auto chunks_of(const ExpertArguments& a, const Tiles& weights, int warp, Slice slice, Entry entry,
                               int count, auto tile_of) {
  if constexpr (Lean) {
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

// Multiplies `count` items of a stream with the rows that row_of(item) gives this lane, and hands each result to
// finish(item, sums).
template <bool Rounded, bool Lean, class Stream>
OUTRIDER_DEVICE void multiply_items(Stream& stream, Slice slice, int count, const ExpertInput& input, auto&& row_of,
                                    auto&& finish) {
  constexpr WeightType kType = Stream::kType;
  const auto load = [&](int row, int chunk) {
    if constexpr (Rounded) {
      return load_quants<kType>(input.quants + row * quant_stride(input.halves.width), chunk);
    } else {
      return lane_part(operand_row(input.halves, row));
    }
  };
  if (count <= 0) return;
  int row = row_of(0);
  auto next = load(row, slice.empty() ? 0 : slice.first());
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    std::array<Sums, Stream::kHeight> sums{};
    if constexpr (Lean) row = row_of(item);
#pragma unroll 1
    for (int chunk = slice.first(); chunk < slice.end; chunk = slice.after(chunk)) {
      const auto inputs = Lean ? load(row, chunk) : next;
      if constexpr (!Lean) {
        const bool last = slice.after(chunk) >= slice.end;
        if (last) row = row_of(min(item + 1, count - 1));
        next = load(row, last ? slice.first() : slice.after(chunk));
      }
      const std::byte* weights = stream.wait();
      if constexpr (Rounded) {
        multiply_rounded(sums, weights, inputs);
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

// Lists of chunks, if any, and rings follow the first `used` bytes of shared memory.
inline Grid lay_out(const Card& card, ExpertArguments& a, dim3 blocks, int warps, int used, bool lean, int stage_bytes,
                    int stages) {
  a.lists_offset = used;
  a.ring = fit_rings(card, round_up(used + (lean ? warps * kListBytes : 0), 128), warps, stage_bytes,
                     stages * stage_bytes, lean);
  return {blocks, warps * kWarp, a.ring.offset + warps * a.ring.bytes, lean ? Footprint::Half : Footprint::Any};
}

// Each takes the lean schedule up to `lean_rows`, if its lists fit.
void launch_gate_up(Context& context, ExpertArguments a, int lean_rows);
void launch_down(Context& context, ExpertArguments a, int lean_rows);

}  // namespace outrider::ops::cuda
