// The schedule of gemm.h for few rows, which is bound by memory or by latency.
#pragma once

#include <array>

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/ring_layout.h"
#include "ops/cuda/runtime/lookahead.h"

namespace outrider::ops::cuda {

// A block's shared memory: barriers, each row's scale, its range, partial sums, old residuals, lists of chunks, rings.
inline constexpr int kScalesOffset = kBarrierBytes;
inline constexpr int kRangeOffset = kScalesOffset + 2 * kGroupRows * static_cast<int>(sizeof(float));
inline constexpr int kPartialsOffset = kRangeOffset + 32;

// What a launch asks the L2 cache to fetch as it ends, since the next kernel cannot start beside it.
struct NextWeights {
  MainWeights matrices;
  int bytes = 0;   // of each of their tiles
  int blocks = 0;  // the launch's last so many share the work
};

// One product's blocks.
struct Share {
  int first_block = 0;
  int tiles = 0;
  int longer_blocks = 0;  // the first blocks have one tile more
  SplitK order;
  int run = 0;  // of slices that are added up apart; parts of one slice add as one part of all would
  int teams = 0;
};

struct SmallMArguments {
  TreeProducts work;
  std::array<Share, kMaxProjections> shares;
  int product_blocks;
  int row_blocks;
  int block_rows;
  int inputs_offset;
  int lists_offset;
  int list_length;
  RingLayout ring;
  float inverse_width;
  int row_bits;  // of the rows that a block has at most
  NextWeights next;
};

struct SmallMPlan {
  SmallMArguments arguments;
  int blocks;
  bool lean;
};

SmallMPlan plan_narrow(const Card& card, const TreeProducts& work, const NextWeights& next);
void launch_narrow(Context& context, const SmallMPlan& plan);

}  // namespace outrider::ops::cuda
