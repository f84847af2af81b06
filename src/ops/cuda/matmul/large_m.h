// The launch plan of the large-M GEMM, which dequantises each weight once for up to 128 rows. `groups` counts a block's
// rows in eights, the N of one MMA. It uses WGMMA and TMA on Hopper, and plain MMA and cp.async elsewhere.
#pragma once

#include <algorithm>
#include <array>

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/ring_layout.h"

namespace outrider::ops::cuda {

inline constexpr int kGroupWarps = 4;  // in a warpgroup; each takes one tile
inline constexpr int kMostRowStages = 8;
inline constexpr int kGroupSumBytes = kGroupRows * kTileRows * sizeof(float);

constexpr bool has_large_m_kernel(int groups, bool warpgroups, bool generic) {
  return groups == 4 || (warpgroups && (groups == 8 || !generic));
}
// The accumulators' registers limit a block to this many warpgroups.
constexpr int most_warpgroups(int groups, bool generic) { return groups == 16 ? 3 : (generic ? 4 : 5); }
// With no more than these, a warp has the registers to add up the slices of 8 groups.
inline constexpr int kFewWarpgroups = 3;
// One stage of the ring of input rows holds at most this many slabs of K.
constexpr int stage_slabs(int groups, bool warpgroups) {
  return std::min((warpgroups ? 16 : 8) / groups, kLargestChunk / kSlab);
}

// A block's shared memory holds the barriers of the weight rings and the row ring, the row scales, the row ring, each
// warp's sums, and the weight rings.
inline constexpr int kRowBarriersOffset = most_warpgroups(1, false) * kGroupWarps * kMaxStages * 8;
inline constexpr int kRowScalesOffset = kRowBarriersOffset + 16 * kMostRowStages;
inline constexpr int kRowRingOffset = 2048;

// The blocks of one GEMM, for one range of rows.
struct LargeMShare {
  int first_block = 0;
  SplitK order;
  int chunk_slabs = 0;
  int first_column = 0;  // in a row of `part_sums`, where its [part, matrix, column] begin
  RingLayout ring;
};

struct LargeMArguments {
  GemmGroup work;
  std::array<LargeMShare, kMaxProjections> shares;
  // The input rows as [row block][slab][row][64], in the swizzle that the MMAs read from shared memory.
  std::byte* staged;
  float* scales;  // each row's deferred RMSNorm factor
  int warps;      // of a block, apart from the warpgroup that copies the rows by TMA
  int block_rows;
  int row_blocks;
  int row_ring_bytes;
  float inverse_width;
  // Split-K partial sums [row, part_stride], which a second kernel adds up. Null if the first writes the outputs.
  float* part_sums;
  int part_stride;
};

struct LargeMPlan {
  LargeMArguments arguments;
  int blocks;
  int threads;
  int shared_bytes;
};

bool suits_large_m(const Card& card, const GemmGroup& work);
LargeMPlan plan_large_m(const Card& card, const GemmGroup& work);
void launch_large_m(Context& context, const LargeMPlan& plan);

}  // namespace outrider::ops::cuda
