// DRAM is idle while a kernel waits for a short one before it, so its blocks prefetch later weights into L2.
#pragma once

#include "ops/cuda/primitives/instructions.cuh"
#include "ops/cuda/runtime/lookahead.h"

namespace outrider::ops::cuda {

// Every warp calls this before pdl_wait(). Each block serves the next launch's block of the same index.
OUTRIDER_DEVICE void prefetch_range(const RangePrefetch& plan, int warp) {
  const Word start = cycle_count();
  const int matrix = block_index() < plan.next.blocks[0] ? 0 : 1;
  const int block = block_index() - matrix * plan.next.blocks[0];
  const int blocks = plan.next.blocks[matrix];
  if (plan.warp_bytes == 0 || block >= blocks) return;
  const Tiles& weights = plan.next.matrices[matrix];
  const int tiles = weights.tiles / blocks;
  const int longer = weights.tiles - tiles * blocks;
  const int offset = plan.skipped_bytes + warp * plan.warp_bytes;
  const int left = (tiles + (block < longer ? 1 : 0)) * weights.tile_bytes() - offset;
  if (left <= 0) return;
  sleep_until(start + warp * plan.pace);
  prefetch(weights.tile(block * tiles + min(block, longer)) + offset, min(left, plan.warp_bytes));
}

}  // namespace outrider::ops::cuda
