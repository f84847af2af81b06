// Flash attention among an image's patches, with no mask. A block takes 128 queries of one head, and each of its four
// warps 32. A head of 72 is four MMAs of depth 16 and one of depth 8, so nothing is padded.
#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/cuda/vision/vision.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarpTiles = 2;  // of 16 queries
constexpr int kBlockQueries = kThreads / kWarp * kWarpTiles * 16;
constexpr int kTileKeys = 64;
constexpr int kStages = 3;
constexpr int kRowBytes = 144;  // an odd multiple of 16, so that ldmatrix meets no bank twice
constexpr int kTileBytes = kTileKeys * kRowBytes;

using Scores = std::array<Sums, kTileKeys / 8>;

OUTRIDER_DEVICE void mma_depth_8(Sums& sums, Word a0, Word a1, Word b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}

OUTRIDER_DEVICE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The online softmax of 16 queries. Lane 4g + t has a part of queries g and g + 8.
template <int Size>
struct QueryTile {
  std::array<Word, Size / 4> queries;  // A operands, one after the other
  std::array<Sums, Size / 8> sums{};
  std::array<float, 2> peaks{-INFINITY, -INFINITY};
  std::array<float, 2> totals{};

  [[nodiscard]] OUTRIDER_DEVICE Fragment query(int k) const {
    return {queries[4 * k], queries[4 * k + 1], queries[4 * k + 2], queries[4 * k + 3]};
  }

  // Turns scores into weights.
  OUTRIDER_DEVICE void weigh(Scores& scores) {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float peak = peaks[q];
#pragma unroll
      for (const Sums& s : scores) peak = fmaxf(peak, fmaxf(s[2 * q], s[2 * q + 1]));
      peak = lane_max<4>(peak);
      const float shrink = power_of_2(peaks[q] - peak);
      peaks[q] = peak;
      totals[q] *= shrink;
#pragma unroll
      for (int i = 0; i < Size / 4; ++i) sums[i / 2][2 * q + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        float& score = scores[i / 2][2 * q + i % 2];
        score = power_of_2(score - peak);
        totals[q] += score;
      }
    }
  }
};

template <int Size>
using QueryTiles = std::array<QueryTile<Size>, kWarpTiles>;

template <int Size>
OUTRIDER_DEVICE std::array<Scores, kWarpTiles> score(const QueryTiles<Size>& tiles, const std::byte* keys) {
  const int lane = lane_index();
  std::array<Scores, kWarpTiles> scores{};
#pragma unroll
  for (int i = 0; i < 2 * kTileKeys / 8; ++i) {
    const int n = i % (kTileKeys / 8);
    const int k = i / (kTileKeys / 8) * 2;
    const Fragment b = ldmatrix(keys + (8 * n + lane % 8) * kRowBytes + 32 * k + lane / 8 * 16);
#pragma unroll
    for (int m = 0; m < kWarpTiles; ++m) mma(scores[m][n], tiles[m].query(k), b[0], b[1]);
#pragma unroll
    for (int m = 0; m < kWarpTiles; ++m) mma(scores[m][n], tiles[m].query(k + 1), b[2], b[3]);
  }
  if constexpr (Size > 64) {
#pragma unroll
    for (int n = 0; n < kTileKeys / 8; n += 4) {
      const Fragment b = ldmatrix(keys + (8 * n + lane) * kRowBytes + 128);
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i) {
        mma_depth_8(scores[i / 4][n + i % 4], tiles[i / 4].queries[16], tiles[i / 4].queries[17], b[i % 4]);
      }
    }
  }
  return scores;
}

template <int Size>
OUTRIDER_DEVICE void add_values(QueryTiles<Size>& tiles, const std::array<Scores, kWarpTiles>& weights,
                                const std::byte* values) {
#pragma unroll
  for (int n = 0; n < kTileKeys / 8; n += 4) {
    std::array<Fragment, 2 * kWarpTiles> a;
#pragma unroll
    for (int i = 0; i < 2 * kWarpTiles; ++i) {
      a[i] = to_fragment(weights[i / 2][n + i % 2 * 2], weights[i / 2][n + i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int d = 0; d < Size / 8; ++d) {
      const Fragment b = ldmatrix_transposed(values + (8 * n + lane_index()) * kRowBytes + 16 * d);
#pragma unroll
      for (int m = 0; m < kWarpTiles; ++m) mma(tiles[m].sums[d], a[2 * m], b[0], b[1]);
#pragma unroll
      for (int m = 0; m < kWarpTiles; ++m) mma(tiles[m].sums[d], a[2 * m + 1], b[2], b[3]);
    }
  }
}

template <int Size>
__global__ void __launch_bounds__(kThreads, 2) attention_kernel(AttendPatches op) {
  constexpr int kPieces = Size / 8;
  const int patches = op.range.grid.count();
  const int head = static_cast<int>(blockIdx.y);
  const std::size_t part = static_cast<std::size_t>(op.heads.count) * patches * Size;
  const half* queries = reinterpret_cast<const half*>(op.heads.data) + static_cast<std::size_t>(head) * patches * Size;
  // Half the threads copy keys and half values, in pieces of 16 bytes. Past the end they repeat the last piece, which
  // gets no weight.
  const int side = thread_index() / kTileKeys;
  const half* own_side = queries + (1 + side) * part;
  const auto request = [&](int first_key, int stage) {
#pragma unroll
    for (int i = 0; i < kPieces && first_key < patches; ++i) {
      const int piece = i * kTileKeys + (thread_index() & (kTileKeys - 1));
      const int place = piece * 16 + piece / kPieces * (kRowBytes - 16 * kPieces);
      cp_async(dynamic_shared() + (2 * stage + side) * kTileBytes + place,
               own_side + 8 * min(first_key * kPieces + piece, patches * kPieces - 1));
    }
    cp_async_commit();
  };
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) request(stage * kTileKeys, stage);

  const int t = lane_index() % 4;
  const int first_row = block_index() * kBlockQueries + warp_index() * kWarpTiles * 16 + lane_index() / 4;
  QueryTiles<Size> tiles;
#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) {
    const half* from = queries + (op.range.first + min(first_row + 8 * i, op.range.count - 1)) * Size + 2 * t;
#pragma unroll
    for (int d = 0; d < kPieces; ++d) tiles[i / 2].queries[2 * d + i % 2] = at<Word>(from + 8 * d);
  }

#pragma unroll 1
  for (int key = 0, stage = 0; key < patches; key += kTileKeys, stage = stage == kStages - 1 ? 0 : stage + 1) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    request(key + (kStages - 1) * kTileKeys, stage == 0 ? kStages - 1 : stage - 1);
    const std::byte* keys = dynamic_shared() + 2 * stage * kTileBytes;
    std::array<Scores, kWarpTiles> scores = score<Size>(tiles, keys);
    if (key + kTileKeys > patches) {
#pragma unroll
      for (int i = 0; i < kWarpTiles * kTileKeys / 8; ++i) {
        // Patches come in fours, so a lane's two keys are both there or both past the end.
        if (key + i / kWarpTiles * 8 + 2 * t < patches) continue;
        scores[i % kWarpTiles][i / kWarpTiles] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
      }
    }
#pragma unroll
    for (int m = 0; m < kWarpTiles; ++m) tiles[m].weigh(scores[m]);
    add_values<Size>(tiles, scores, keys + kTileBytes);
  }

#pragma unroll
  for (int i = 0; i < 2 * kWarpTiles; ++i) {
    const float factor = 1 / lane_sum<4>(tiles[i / 2].totals[i % 2]);
    const int row = first_row + 8 * i;
    if (row >= op.range.count) continue;
    half* out = reinterpret_cast<half*>(op.out) + (static_cast<std::size_t>(row) * op.heads.count + head) * Size;
#pragma unroll
    for (int d = 0; d < kPieces; ++d) {
      const Sums& sums = tiles[i / 2].sums[d];
      at<Word>(out + 8 * d + 2 * t) = pack_halves(sums[i % 2 * 2] * factor, sums[i % 2 * 2 + 1] * factor);
    }
  }
}

}  // namespace

void CudaVision::apply(const AttendPatches& op) {
  launch(op.heads.size == 64 ? attention_kernel<64> : attention_kernel<72>,
         {dim3(ceil_div(op.range.count, kBlockQueries), op.heads.count), kThreads, kStages * 2 * kTileBytes}, op);
}

}  // namespace outrider::ops::cuda
