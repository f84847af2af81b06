// The delta rule of prefill, in its chunked form on tensor cores, with a page of rows to a chunk.
//
// With G the running sum of log decays in a chunk, D_ij = exp(G_i - G_j) and S the state before it:
//   U = T (V - exp(G) K S),  T = (I + beta D (K K') below the diagonal)^-1 beta
//   O = exp(G) Q S + A U,    A = D (Q K') on and below the diagonal
//   S = exp(G_last) S + K' (D_last U)
// Only the products with S must go in turn, so they have a kernel to themselves (walk.cu). Before it, all chunks get
// their Q, K, V, T and A at once (chunks.cu), and after it all rows get their gated RMSNorm (prefill.cu).
// This file has what those kernels hand to each other, in FP16 and laid out as the tensor cores read it.
#pragma once

#include <numbers>

#include "ops/cuda/delta_rule/state.h"
#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda::delta {

inline constexpr int kRows = kPageTokens;
inline constexpr int kSize = kDeltaHeadSize;
inline constexpr int kRowTiles = kRows / 16;
inline constexpr int kWalkColumns = 64;  // of the state's value columns, in one block of the walk
inline constexpr int kSpareChunks = 16;  // a launch has room for so many part-filled chunks
inline constexpr int kMostChunks = kMaxPrefillRows / kRows + kSpareChunks;

// A chunk's queries or keys, as two slabs of 64 columns with the 128-byte swizzle.
struct alignas(16) Slabs {
  static constexpr int kSlabBytes = kRows * kSlab * sizeof(half);

  OUTRIDER_DEVICE static unsigned offset(unsigned row, unsigned column) {
    return column / kSlab * kSlabBytes + row * 128 + ((column % kSlab / 8) ^ (row % 8)) * 16 + column % 8 * 2;
  }
  OUTRIDER_DEVICE Word& pair(int slab, unsigned offset) { return at<Word>(&bytes[offset] + slab * kSlabBytes); }
  // This lane's address for an ldmatrix of the 16 x 16 tile.
  OUTRIDER_DEVICE const std::byte* tile(int row_tile, int column_tile) const {
    const unsigned own = offset(lane_index() % 16, 16 * (column_tile % 4) + lane_index() / 16 * 8);
    return &bytes[own] + column_tile / 4 * kSlabBytes + row_tile * 16 * 128;
  }

  std::array<std::byte, 2 * kSlabBytes> bytes;
};

// 16 x 16 values, as the four 8 x 8 matrices of an MMA's A operand.
struct alignas(16) Tile {
  OUTRIDER_DEVICE void store(const Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i * kWarp + lane_index()] = fragment[i];
  }
  OUTRIDER_DEVICE Fragment load() const { return ldmatrix(&words[4 * lane_index()]); }
  OUTRIDER_DEVICE half& value(int row, int column) {
    return reinterpret_cast<half*>(this)[(row / 8 + column / 8 * 2) * 64 + row % 8 * 8 + column % 8];
  }

  std::array<Word, 4 * kWarp> words;
};

// The tiles on and below the diagonal of a chunk's rows by its rows.
struct Triangle {
  static constexpr int index(int row_tile, int column_tile) { return row_tile * (row_tile + 1) / 2 + column_tile; }
  OUTRIDER_DEVICE Tile& tile(int row_tile, int column_tile) { return tiles[index(row_tile, column_tile)]; }

  std::array<Tile, kRowTiles*(kRowTiles + 1) / 2> tiles;
};

struct KeyChunk {
  Slabs queries;
  Slabs keys;
};

struct Relations {
  Triangle solve;                       // T
  Triangle attend;                      // A
  std::array<float, kRows> from_start;  // exp(G)
  std::array<float, kRows> to_end;      // D_last
};

// One block's columns. The walk leaves O in the place of V.
union Columns {
  std::array<std::array<uint4, kWalkColumns>, kRows / 8> values;   // 8 rows of a column in each
  std::array<std::array<uint2, kWalkColumns / 4>, kRows> outputs;  // of each 16 columns, 2t, 2t + 1 and those + 8
};

struct ValueChunk {
  Relations relations;
  std::array<Columns, kSize / kWalkColumns> columns;
};

// One sequence's part of the step.
struct Span {
  HeadState* states;
  int first_row;
  int rows;
  int first_chunk;
  std::int16_t first_snapshot;
  std::int16_t end_snapshot;
};

struct Snapshot {
  HeadState* states;
  int rows;
};

struct Arguments {
  DeltaRule op;
  KeyChunk* key_chunks;      // [key heads, chunk_count]
  ValueChunk* value_chunks;  // [value heads, chunk_count]
  int chunk_count;
  int span_count;
  std::array<std::uint8_t, kMostChunks> span_of_chunk;
  std::array<Span, kMaxPrefillSequences> spans;
  std::array<Snapshot, kMaxStepSnapshots> snapshots;

  // The state is stored for each snapshot, and last of all for the sequence itself.
  OUTRIDER_DEVICE Snapshot destination(const Span& span, int copy) const {
    return copy < span.end_snapshot ? snapshots[copy] : Snapshot{span.states, span.rows};
  }
};

// A block's chunk. Blocks take the last chunks first: what the kernel before wrote last is still in L2, and so are the
// first chunks when the next kernel starts.
struct Place {
  OUTRIDER_DEVICE explicit Place(const Arguments& a)
      : chunk(static_cast<int>(gridDim.y - 1 - blockIdx.y)),
        span(a.spans[a.span_of_chunk[chunk]]),
        first_row((chunk - span.first_chunk) * kRows),
        last(span.rows - 1 - first_row),
        width(DeltaColumns{a.op.shape}.width()),
        first(a.op.projected + (span.first_row + first_row) * width) {}

  // Rows count from the chunk's first, and those past the sequence's end read as its last.
  OUTRIDER_DEVICE const float* projected(int row, int column) const { return first + column + min(row, last) * width; }

  // A head's channel before convolution. Only a row that `may_precede` the chunk can be in the history.
  OUTRIDER_DEVICE const float* input(int head, int channel, int column, int row, bool may_precede) const {
    if (may_precede && first_row + row < 0) return &span.states[head].history[kHistory + first_row + row][channel];
    return projected(row, column);
  }

  int chunk;
  const Span& span;
  int first_row;
  int last;
  int width;
  const float* first;
};

// These two flush subnormal numbers to zero, which saves half their instructions.
OUTRIDER_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

OUTRIDER_DEVICE float quick_sigmoid(float x) {
  float share = 1 + quick_exp2(x * -std::numbers::log2e_v<float>);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  return share;
}

OUTRIDER_DEVICE float quick_silu(float x) { return x * quick_sigmoid(x); }

// The lanes of a warp have four columns each of a few rows. This gives the r-th group of neighbouring lanes the dot
// product of row r. Each round of shuffles halves the rows that a lane keeps.
template <std::size_t Rows>
OUTRIDER_DEVICE float row_dots(const std::array<float4, Rows>& left, const std::array<float4, Rows>& right) {
  constexpr int kLanes = kWarp / Rows;
  std::array<float, Rows> sums;
#pragma unroll
  for (std::size_t i = 0; i < Rows; ++i) sums[i] = dot(left[i], right[i]);
#pragma unroll
  for (int kept = Rows / 2; kept > 0; kept /= 2) {
    const bool upper = (lane_index() & kLanes * kept) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? sums[i] : sums[i + kept];
      sums[i] = (upper ? sums[i + kept] : sums[i]) + __shfl_xor_sync(kAllLanes, given, kLanes * kept);
    }
  }
  return lane_sum<kLanes>(sums[0]);
}

using TileSums = std::array<Sums, 2>;

// Adds left times the transpose of `rows`.
OUTRIDER_DEVICE void multiply_by_rows(Sums* sums, const Fragment& left, const Fragment& rows) {
  mma(sums[0], left, rows[0], rows[2]);
  mma(sums[1], left, rows[1], rows[3]);
}

// Transposes an 8 x 8 matrix of which each lane holds a pair.
OUTRIDER_DEVICE Word transposed(Word pair) {
  Word result = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

void prepare_chunks(Context& context, const Arguments& arguments);
void walk_chunks(Context& context, const Arguments& arguments);

}  // namespace outrider::ops::cuda::delta
