// The schedule of gemm.h for many rows, which unpacks each weight once for up to 128 of them.
#pragma once

#include <algorithm>
#include <array>

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/ring_layout.h"

namespace outrider::ops::cuda {

inline constexpr int kGroupWarps = 4;  // of a warpgroup; each takes one tile
inline constexpr int kMostRowStages = 8;
inline constexpr int kGroupSumBytes = kGroupRows * kTileRows * sizeof(float);

constexpr bool has_wide_kernel(int groups, bool warpgroups, bool generic) {
  return groups == 4 || (warpgroups && (groups == 8 || !generic));
}
// The registers of a block set this.
constexpr int most_warpgroups(int groups, bool generic) { return groups == 16 ? 3 : (generic ? 4 : 5); }
// The most slabs of the rows in one stage of their ring.
constexpr int stage_slabs(int groups, bool warpgroups) {
  return std::min((warpgroups ? 16 : 8) / groups, kLargestChunk / kSlab);
}

// A block's shared memory: the barriers of the warps' rings of weights and of the ring of rows, each row's scale, the
// ring of rows, each warp's sums, the rings of weights.
inline constexpr int kRowBarriersOffset = most_warpgroups(1, false) * kGroupWarps * kMaxStages * 8;
inline constexpr int kRowScalesOffset = kRowBarriersOffset + 16 * kMostRowStages;
inline constexpr int kRowRingOffset = 2048;

// One product's blocks, for one range of rows.
struct WideShare {
  int first_block = 0;
  SplitK order;
  int first_column = 0;  // in a row of `part_sums`, where its [part, matrix, column] begin
  RingLayout ring;
};

struct LargeMArguments {
  TreeProducts work;
  std::array<WideShare, kMaxProjections> shares;
  // For each range of a block's rows, slab after slab as tensor cores read them from shared memory.
  std::byte* staged;
  float* scales;  // of each row
  int block_rows;
  int row_blocks;
  int row_ring_bytes;
  float inverse_width;
  // [row, part_stride], for a second kernel to add up. Null if the first writes the outputs.
  float* part_sums;
  int part_stride;
};

struct LargeMPlan {
  LargeMArguments arguments;
  int blocks;
  int threads;
  int shared_bytes;
};

bool suits_wide(const Card& card, const TreeProducts& work);
LargeMPlan plan_wide(const Card& card, const TreeProducts& work);
void launch_wide(Context& context, const LargeMPlan& plan);

}  // namespace outrider::ops::cuda
