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

OUTRIDER_DEVICE int row_stages(int ring_bytes, int stage_bytes) {
  return min(ring_bytes / stage_bytes, kMostRowStages);
}

// The whole block calls this.
OUTRIDER_DEVICE void open_row_ring(bool tma, int reading_warps) {
  if (thread_index() < kMostRowStages) {
    init_barrier(filled_barrier(thread_index()), tma ? 1 : thread_count());
    init_barrier(emptied_barrier(thread_index()), reading_warps);
  }
  __syncthreads();
}

// One thread fills the ring by TMA. Its warp does nothing else, so that no reader has to wait for the other readers.
class RowProducer {
 public:
  OUTRIDER_DEVICE RowProducer(int ring_bytes, int stage_bytes)
      : stage_bytes_(stage_bytes), stages_(row_stages(ring_bytes, stage_bytes)) {}

  OUTRIDER_DEVICE void push(const std::byte* from) {
    if (laps_ > 0) wait_for_phase(emptied_barrier(stage_), (laps_ - 1) & 1);
    expect_bytes(filled_barrier(stage_), stage_bytes_);
    tma_load(dynamic_shared() + (kRowRingOffset + stage_ * stage_bytes_), from, stage_bytes_, filled_barrier(stage_));
    if (++stage_ < stages_) return;
    stage_ = 0;
    ++laps_;
  }

 private:
  int stage_bytes_;
  int stages_;
  int stage_ = 0;
  int laps_ = 0;
};

// Every reading warp makes the same calls. Without a RowProducer, they also fill the ring together by cp.async.
template <int StageBytes>
class RowRing {
 public:
  OUTRIDER_DEVICE explicit RowRing(int bytes) : stages_(row_stages(bytes, StageBytes)) {}

  OUTRIDER_DEVICE int stages() const { return stages_; }

  OUTRIDER_DEVICE static void fill(int stage, const std::byte* from) {
#pragma unroll 2
    for (int done = 16 * thread_index(); done < StageBytes; done += 16 * thread_count()) {
      cp_async(memory(stage) + done, from + done);
    }
    cp_async_arrive(filled_barrier(stage));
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

  OUTRIDER_DEVICE void refill_previous(const std::byte* from) const {
    wait_for_phase(emptied_barrier(previous_ >> 1), previous_ & 1);
    fill(previous_ >> 1, from);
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
