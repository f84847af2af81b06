// The weight pipeline of a tree step's GEMM and expert kernels. Each warp has a ring of stages in shared memory, with
// an mbarrier for each, and fills it by TMA or cp.async. A stage holds whole chunks, which are aligned to 16 bytes.
#pragma once

#include "ops/cuda/primitives/ring_layout.h"
#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {

// For a half-occupancy kernel's launch bounds. Without PDL no other kernel could use the registers that it left.
#if __CUDA_ARCH__ >= 900
inline constexpr int kHalfOccupancyBlocks = 2;
#else
inline constexpr int kHalfOccupancyBlocks = 1;
#endif

OUTRIDER_DEVICE Word ring_barrier(int warp, int stage) {
  return shared_address(dynamic_shared()) + (warp * kMaxStages + stage) * 8;
}

// A warp calls this before its first stream.
OUTRIDER_DEVICE void open_ring(const RingLayout& ring, int warp) {
  if (lane_index() < kMaxStages) init_barrier(ring_barrier(warp, lane_index()), ring.tma ? 1 : kWarp);
  __syncwarp();
}

// A warp calls this between two streams.
OUTRIDER_DEVICE void reopen_ring(const RingLayout& ring, int warp) {
  if (lane_index() < kMaxStages) discard_barrier(ring_barrier(warp, lane_index()));
  open_ring(ring, warp);
}

// One warp's split-K share of a tile's `end` chunks. Runs of `run` chunks, a power of two, go to `count` warps in turn.
struct Slice {
  int end;
  int index = 0;
  int count = 1;
  int run = 1;

  OUTRIDER_DEVICE int first() const { return index * run; }
  OUTRIDER_DEVICE bool empty() const { return first() >= end; }
  OUTRIDER_DEVICE int chunk(int nth) const { return (nth / run * count + index) * run + nth % run; }
  OUTRIDER_DEVICE int length() const {
    return end / (run * count) * run + max(0, min(run, end % (run * count) - first()));
  }
  OUTRIDER_DEVICE int after(int chunk) const {
    return chunk + 1 + (((chunk + 1) & (run - 1)) == 0 ? (count - 1) * run : 0);
  }
};

// Reads a warp's chunks from a list in shared memory, since computing each address would take too many registers.
class ChunkList {
 public:
  // The list holds each chunk's distance from `base` in units of 16 bytes, and then -1.
  OUTRIDER_DEVICE ChunkList(int list, const std::byte* base) : base_(base), entry_(list) {}

  OUTRIDER_DEVICE bool done() const { return offset() < 0; }
  OUTRIDER_DEVICE static int tile_bytes() { return 0; }

  OUTRIDER_DEVICE const std::byte* next() {
    const std::byte* address = base_ + std::size_t{16} * static_cast<unsigned>(offset());
    entry_ += 4;
    return address;
  }

 private:
  OUTRIDER_DEVICE int offset() const { return at<int>(dynamic_shared() + entry_); }

  const std::byte* base_;
  int entry_;
};

// Streams the chunks that `source` names, each with the same chunk of the next `Height` - 1 tiles. A source has done(),
// next() and tile_bytes(). No kernel writes weights, so a stream can start before pdl_wait(). A warp must take one
// stream to its end before it starts another.
template <WeightType Type, int Height, class Source>
class ChunkStream {
 public:
  static constexpr WeightType kType = Type;
  static constexpr int kHeight = Height;

  OUTRIDER_DEVICE ChunkStream(const RingLayout& ring, int warp, const Source& source)
      : ring_(ring), source_(source), warp_(warp) {
    const Word start = cycle_count();
#pragma unroll 1
    for (int stage = 0; has_stage(stage) && !source_.done(); ++stage) {
      if (ring.pace > 0) sleep_until(start + (stage * kStreamWarps + warp) * ring.pace);
      request<false>(stage);
    }
  }

  OUTRIDER_DEVICE const std::byte* wait() const {
    wait_for_phase(barrier(turn_ / 2), turn_ % 2);
    return memory(turn_ / 2);
  }

  OUTRIDER_DEVICE void release() {
    __syncwarp();
    request<true>(turn_ / 2);
    turn_ = has_stage(turn_ / 2 + 1) ? turn_ + 2 : ~turn_ & 1;
  }

 private:
  static constexpr int kBytes = chunk_bytes(Type);

  OUTRIDER_DEVICE bool has_stage(int stage) const {
    return stage < kMaxStages && (stage + 1) * Height * kBytes <= ring_.bytes;
  }
  OUTRIDER_DEVICE Word barrier(int stage) const { return ring_barrier(warp_, stage); }

  OUTRIDER_DEVICE std::byte* memory(int stage) const {
    return dynamic_shared() + (ring_.offset + warp_ * ring_.bytes + stage * Height * kBytes);
  }

  template <bool WasRead>
  OUTRIDER_DEVICE void request(int stage) {
    if (source_.done()) return;
    const std::byte* from = source_.next();
    std::byte* to = memory(stage);
    if (ring_.tma) {
      if (!elect_lane()) return;
      if constexpr (WasRead) fence_async_proxy();  // or TMA could overtake the warp's reads of the stage
      expect_bytes(barrier(stage), Height * kBytes);
#pragma unroll
      for (int i = 0; i < Height; ++i)
        tma_load_evict_first(to + i * kBytes, from + i * source_.tile_bytes(), kBytes, barrier(stage));
      return;
    }
#pragma unroll 1
    for (int done = lane_not_hoisted() * 16; done < kBytes; done += kWarp * 16) {
#pragma unroll
      for (int i = 0; i < Height; ++i) cp_async(to + i * kBytes + done, from + i * source_.tile_bytes() + done);
    }
    cp_async_arrive(barrier(stage));
  }

  const RingLayout& ring_;
  Source source_;
  int warp_;
  unsigned turn_ = 0;  // twice the stage, plus the parity of its barrier's phase
};

template <int Height = 1, WeightType Type, class Source>
OUTRIDER_DEVICE auto start_stream(TypeTag<Type> /*type*/, const RingLayout& ring, int warp, const Source& source) {
  return ChunkStream<Type, Height, Source>(ring, warp, source);
}

}  // namespace outrider::ops::cuda
