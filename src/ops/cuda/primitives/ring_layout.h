// Says where the weight rings of chunk_stream.cuh lie in a block's shared memory.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "ops/cuda/runtime/card.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

inline constexpr int kMaxStages = 6;
// The rings' barriers come first in a block's shared memory.
inline constexpr int kBarrierBytes = kStreamWarps * kMaxStages * 8;

struct RingLayout {
  int offset = 0;
  int bytes = 0;     // of one warp's ring
  bool tma = false;  // TMA fills it, which keeps weights out of the way of the other loads
  // A block's first requests are this many cycles apart, or they would stall the kernel that is still running.
  int pace = 0;
};

class TooLittleSharedMemory : public std::runtime_error {
 public:
  TooLittleSharedMemory()
      : std::runtime_error("this GPU has too little shared memory for so many rows of these weights") {}
};

// Lays out rings from `offset` on, of `wanted` bytes each if that fits, but of no fewer than `least`.
inline RingLayout fit_rings(const Card& card, int offset, int warps, int least, int wanted, bool half) {
  const int room = (card.shared_bytes - offset) / warps;
  if (room < least) throw TooLittleSharedMemory();
  const int half_room = std::max(least, (card.half_shared_bytes() - offset) / warps);
  // A second stage is worth more than the next kernel's early start, where the card has no room for both.
  const bool leaves_half = half && card.has_pdl && (card.pairs_kernels || half_room >= 2 * least);
  const int bytes = std::min(wanted, leaves_half ? half_room : room);
  return {offset, bytes / 16 * 16, card.has_tma};
}

}  // namespace outrider::ops::cuda
