// The launch plan of the small-M GEMM, a GEMV for up to 16 rows at a time. Its half-occupancy variant has 64 registers
// and half an SM's shared memory, so that with PDL the next kernel can start beside it.
#pragma once

#include <array>

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/ring_layout.h"
#include "ops/cuda/runtime/lookahead.h"

namespace outrider::ops::cuda {

// A block's shared memory holds barriers, row scales, its Range, partial sums, old residuals, chunk lists and rings.
inline constexpr int kScalesOffset = kBarrierBytes;
inline constexpr int kRangeOffset = kScalesOffset + 2 * kGroupRows * static_cast<int>(sizeof(float));
inline constexpr int kPartialsOffset = kRangeOffset + 32;

// A full-occupancy launch prefetches these into L2 as it ends, since the next kernel cannot start beside it.
struct NextWeights {
  std::array<Tiles, 2> matrices;
  int bytes = 0;   // from the start of each tile
  int blocks = 0;  // how many of the launch's last blocks share the work
};

// The blocks of one GEMM.
struct Share {
  int first_block = 0;
  int tiles = 0;
  int longer_blocks = 0;  // the first blocks have one tile more
  SplitK order;
  int run = 0;  // how many slices the epilogue adds up before it adds their sum to the total
  int teams = 0;
};

struct SmallMArguments {
  GemmGroup work;
  std::array<Share, kMaxProjections> shares;
  int gemm_blocks;
  int row_blocks;
  int block_rows;
  int inputs_offset;
  int lists_offset;
  int list_length;
  RingLayout ring;
  float inverse_width;
  int row_bits;  // log2 of the most rows that a block has
  NextWeights next;
  RangePrefetch next_ranges;  // for the half-occupancy variant
};

struct SmallMPlan {
  SmallMArguments arguments;
  int blocks;
  bool half_occupancy;
};

SmallMPlan plan_small_m(const Card& card, const GemmGroup& work);
void launch_small_m(Context& context, const SmallMPlan& plan);

}  // namespace outrider::ops::cuda
