// The multi-stage pipeline that brings the large-M GEMM's input rows into shared memory, a few slabs of K at a time.
// Each stage has a "filled" and an "emptied" mbarrier, and is aligned to 1,024 bytes for WGMMA's swizzle.
#pragma once

#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda {

OUTRIDER_DEVICE Word filled_barrier(int stage) {
  return shared_address(dynamic_shared()) + kRowBarriersOffset + 16 * stage;
}
OUTRIDER_DEVICE Word emptied_barrier(int stage) { return filled_barrier(stage) + 8; }

// The whole block calls this.
OUTRIDER_DEVICE void open_row_ring(bool tma) {
  if (thread_index() < kMostRowStages) {
    init_barrier(filled_barrier(thread_index()), tma ? 1 : thread_count());
    init_barrier(emptied_barrier(thread_index()), warp_count());
  }
  __syncthreads();
}

// Every warp makes the same calls. With `Tma` the first warp issues the copies; otherwise all threads use cp.async.
template <int StageBytes, bool Tma>
class RowRing {
 public:
  OUTRIDER_DEVICE explicit RowRing(int bytes) : stages_(min(bytes / StageBytes, kMostRowStages)) {}

  OUTRIDER_DEVICE int stages() const { return stages_; }

  OUTRIDER_DEVICE void fill(int stage, const std::byte* from, int warp) const {
    if constexpr (Tma) {
      if (warp != 0 || !elect_lane()) return;
      expect_bytes(filled_barrier(stage), StageBytes);
      tma_load(memory(stage), from, StageBytes, filled_barrier(stage));
    } else {
#pragma unroll 2
      for (int done = 16 * thread_index(); done < StageBytes; done += 16 * thread_count()) {
        cp_async(memory(stage) + done, from + done);
      }
      cp_async_arrive(filled_barrier(stage));
    }
  }

  OUTRIDER_DEVICE const std::byte* take_next() {
    previous_ = turn_;
    turn_ = turn_ < 0 ? 0 : (turn_ / 2 + 1 < stages_ ? turn_ + 2 : ~turn_ & 1);
    wait_for_phase(filled_barrier(turn_ >> 1), turn_ & 1);
    return memory(turn_ >> 1);
  }

  OUTRIDER_DEVICE bool has_previous() const { return previous_ >= 0; }

  OUTRIDER_DEVICE void release_previous() const {
    __syncwarp();
    if (has_previous() && lane_index() == 0) arrive(emptied_barrier(previous_ >> 1));
  }

  OUTRIDER_DEVICE void refill_previous(const std::byte* from, int warp) const {
    if (Tma && warp != 0) return;
    wait_for_phase(emptied_barrier(previous_ >> 1), previous_ & 1);
    fill(previous_ >> 1, from, warp);
  }

 private:
  OUTRIDER_DEVICE static std::byte* memory(int stage) {
    return dynamic_shared() + (kRowRingOffset + stage * StageBytes);
  }

  int stages_;
  int turn_ = -1;  // twice the stage, plus the parity of its barriers' phase
  int previous_ = -1;
};

}  // namespace outrider::ops::cuda
