// THE CONSTANTS IN THIS FILE DECIDE BITS.
//
// Floating-point addition is not associative, so whatever cuts a sum into pieces can change the text. Every such cut
// follows from one matrix's shape and type, or from a row's own position. None follows from the number of SMs or
// threads, the shared memory, the other matrices of a launch or the other rows of a step. Three sizes that belong to
// memory layouts also cut sums: kPageTokens (step.h), kCacheBlock (attention.h) and chunk_columns() (tiles/layout.h).
// A rank's part of a matrix takes the order of the whole matrix.
// After a change, bits_tests fails and prints the hashes to store.
#pragma once

#include <algorithm>
#include <bit>

namespace outrider::ops {

// These fix the routed experts' sums on every device; expert_arithmetic.h says how.
inline constexpr int kInputBlock = 32;
inline constexpr int kExpertSplits = 4;
inline constexpr int kExpertSplitColumns = 256;

inline constexpr int kCpuAttentionPages = 4;  // in each split of a tree step's attention
inline constexpr int kCpuSoftmaxRun = 64;     // vectors that are summed in FP32 before they go to a double
// The delta rule takes a strip of the state's columns at a time, and keeps this many vectors of partial sums for it.
inline constexpr int kStripColumns = 32;
inline constexpr int kCpuDeltaVectors = 8;

// The rest of this file is about the GPU.
inline constexpr int kAttentionSplits = 64;      // in a tree step, page p goes to split p % kAttentionSplits
inline constexpr int kAttentionTileKeys = 32;    // the online softmax takes in this many keys at once
inline constexpr int kDeltaKeyLanes = 8;         // they share the keys of a state's column in a tree step
inline constexpr int kDrawThreads = 1024;        // they sum a draw's softmax, with one for each part of the logits
inline constexpr int kLogitPart = 256;           // a warp sums the softmax over this many logits
inline constexpr int kNormThreads = 512;         // they share a row's RMSNorm in Embed, MtpInput and LmHead
inline constexpr int kPrefillNormThreads = 256;  // they share the other RMSNorms of prefill
inline constexpr int kMixerWarps = 8;  // they share one residual stream of a row: its RMSNorm, and its chunks of K
inline constexpr float kDeferredNormScale = 1.0F / 16;  // keeps an operand within FP16 until its RMSNorm is applied

// Hopper's attention for heads of 256 (cuda/attention/pipeline.cuh) has splits of its own. A split is a run of pages
// that recurs with a period, so that a row has only so many. Its softmax takes in a page at once.
struct PageRuns {
  int pages;
  int period;
};
inline constexpr PageRuns kPrefillRuns{64, 512};
inline constexpr PageRuns kTreeRuns{8, 512};
// A tree step's first splits do not recur, so that requests with a common prefix can share them. They start short, for
// the latency of short contexts.
inline constexpr int kLeadingSplits = 64;
constexpr int tree_split_start(int split) {
  return std::max({2 * split, 4 * split - 8, kTreeRuns.pages * (split - 6)});
}
inline constexpr float kSoftmaxSlack = 8;  // a score may exceed the softmax's reference by this much, in base 2

// Sparse attention takes the keys that a row chose in tiles. In a tree step tile t goes to split t % kSparseSplits,
// which gives each split three tiles of a budget of 2,048 tokens and a tail.
inline constexpr int kSparseSplits = 22;
// In prefill, a row below this position goes through all keys with a mask instead, and shares them with its neighbours.
constexpr int masked_positions(int budget_tokens) { return std::min((budget_tokens + 15) / 16 * 64, 1 << 15); }

// How a GPU splits K, the columns of a dense matrix, in a tree step. Chunk c of a tile (tiles/layout.h) is in slice
// c % slices, and slice s in part s % parts. A slice is one chain of MMAs from zero. A part adds its slices to zero in
// turn, and the result adds the parts likewise. So one part of all slices gives the same bits as a part for each.
struct SplitK {
  int slices = 1;  // the small-M kernel gives each a warp; a power of two
  int parts = 1;   // the large-M kernel gives each a block; a power of two

  bool operator==(const SplitK&) const = default;
};

inline constexpr int kMaxSlices = 16;
// Matrices of up to this many tiles, such as the K and V projections, usually share a launch with a taller one.
inline constexpr int kShortMatrixTiles = 64;

// For a matrix of `tiles` tiles, each of `chunks` chunks that hold `columns` columns together. The gate and up of a
// feed-forward block count as one matrix of the gate's type, with `pairs` = 2.
constexpr SplitK split_k(int tiles, int chunks, int columns, int pairs = 1) {
  // These were chosen for 132 SMs of 16 warps. On other cards the kernels deal the same pieces out differently.
  constexpr int kFewestPieces = 512;     // below this, more slices pay even if they are of unequal length
  constexpr int kMostPieces = 10'240;    // above this, more slices only mean more partial sums to keep
  constexpr int kTallMatrixTiles = 384;  // enough to fill a card without parts
  constexpr int kParts = 4;

  const int height = tiles * pairs;
  int slices = std::min<int>(kMaxSlices / pairs, std::bit_ceil<unsigned>(chunks));
  while (slices > 1 && height * slices / 2 >= kFewestPieces) {
    // Unequal slices are those of which the longest is a fifth longer than the mean.
    const bool unequal = 5 * slices * ((chunks + slices - 1) / slices) >= 6 * chunks;
    if (!unequal && (slices == 2 || height * slices <= kMostPieces)) break;
    slices /= 2;
  }
  // Parts cost a launch that adds them. The output and down projections gain from them: they are neither short nor
  // much taller than wide, and a launch must update the residual after them anyway.
  const bool has_parts = height > kShortMatrixTiles && height < kTallMatrixTiles && 2 * 16 * height < 3 * columns;
  return {slices, has_parts ? std::min<int>({kParts, slices, static_cast<int>(std::bit_floor<unsigned>(chunks))}) : 1};
}

}  // namespace outrider::ops
