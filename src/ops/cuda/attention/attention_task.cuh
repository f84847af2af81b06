// The main loop of flash attention: one block passes over the key tiles of a Task with an online softmax. Queries and
// softmax weights are the MMAs' A operands in registers, and keys and values their B operands from shared memory.
#pragma once

#include "ops/cuda/attention/attention_tiles.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {

inline constexpr int kMaxWarps = 8;
inline constexpr float kNoScore = -1e30F;

// One warp's online softmax. Index 0 is query lane / 4, and index 1 is the query 8 further on. With few queries,
// `Parts` warps compute the same weights and share out the values' dimensions.
template <int Size, int Parts>
struct Softmax {
  static constexpr int kOwn = Size / Parts;
  int first_dimension;
  std::array<Fragment, Size / 16> queries;
  std::array<Sums, kOwn / 8> values{};
  std::array<float, 2> largest{kNoScore, kNoScore};
  std::array<float, 2> total{};  // this lane's part of the denominator
  std::array<int2, 2> visible;   // the first key and the last

  // mask(q) has a bit for each key of the tile, and hides those whose bit is 0.
  OUTRIDER_DEVICE void add_tile(int stage, int first_key, auto&& mask) {
    const int lane = lane_not_hoisted();
    const std::array<Word, 2> hidden{~mask(0) >> lane % 4 * 2, ~mask(1) >> lane % 4 * 2};
    std::array<Sums, kKeys / 8> scores{};
#pragma unroll
    for (int d = 0; d < Size / 32; ++d) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const Fragment keys = ldmatrix(tile_piece<Size>(stage, 8 * n + lane % 8, 4 * d + lane / 8));
        mma(scores[n], queries[2 * d], keys[0], keys[1]);
        mma(scores[n], queries[2 * d + 1], keys[2], keys[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if ((hidden[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1) != 0) scores[i / 4][i % 4] = -INFINITY;
    }
    rescale(weigh(scores, first_key));
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      const Fragment weights = to_fragment(scores[2 * k], scores[2 * k + 1]);
#pragma unroll
      for (int d = 0; d < kOwn / 16; ++d) {
        const Fragment v = ldmatrix_transposed(
            tile_piece<Size>(stage, kKeys + 16 * k + lane % 16, first_dimension / 8 + 2 * d + lane / 16));
        mma(values[2 * d], weights, v[0], v[1]);
        mma(values[2 * d + 1], weights, v[2], v[3]);
      }
    }
  }

  // Turns a tile's scores into weights, and gives the factors by which all that came before shrinks.
  OUTRIDER_DEVICE std::array<float, 2> weigh(std::array<Sums, kKeys / 8>& scores, int first_key) {
    const int lane = lane_not_hoisted();
    const float scale = static_cast<float>(M_LOG2E) / sqrtf(Size);
    std::array<float, 2> shrink;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      float best = largest[q];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
        float& score = scores[i / 2][2 * q + i % 2];
        score = key >= visible[q].x && key <= visible[q].y ? score * scale : -INFINITY;
        best = fmaxf(best, score);
      }
      best = lane_max<4>(best);
      shrink[q] = exp2f(largest[q] - best);
      largest[q] = best;
      total[q] *= shrink[q];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * q + i % 2];
        score = exp2f(score - best);
        total[q] += score;
      }
    }
    return shrink;
  }

  OUTRIDER_DEVICE void rescale(const std::array<float, 2>& shrink) {
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (Sums& sums : values)
        sums = {sums[0] * shrink[0], sums[1] * shrink[0], sums[2] * shrink[1], sums[3] * shrink[1]};
    }
  }

  OUTRIDER_DEVICE void store_split(const AttentionArguments& a, int index, int q, float denominator) const {
    const int t = lane_index() % 4;
    if (t == 0 && first_dimension == 0) a.split_weights[index] = {largest[q], denominator};
    float* to = a.split_values + static_cast<std::size_t>(index) * Size + first_dimension + 2 * t;
#pragma unroll
    for (int n = 0; n < kOwn / 8; ++n) at<float2>(to + 8 * n) = {values[n][2 * q], values[n][2 * q + 1]};
  }
};

// A row of the target sees every key up to its own.
OUTRIDER_DEVICE auto causal(const AttentionArguments& a) {
  return [&a](int position) { return int2{a.op.first_key, position}; };
}

struct LaneQueries {
  std::array<int, 2> row;
  std::array<int, 2> head;
};

// Starts the softmax of the 16 queries from `warp_query` on.
template <int Size, int Parts>
OUTRIDER_DEVICE LaneQueries load_queries(const AttentionArguments& a, const Task& task, int warp_query, auto&& keys_at,
                                         Softmax<Size, Parts>& softmax) {
  const int ratio = a.op.shape.heads / a.op.shape.kv_heads;
  const int lane = lane_index();
  const bool busy = warp_query < task.end_query;
  LaneQueries own;
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const int query = min(warp_query + lane / 4 + 8 * q, task.end_query - 1);
    own.row[q] = task.first_row + query / ratio;
    own.head[q] = task.kv_head * ratio + query % ratio;
    softmax.visible[q] = keys_at(task.first_position + query / ratio);
    const half* from = a.queries + (own.row[q] * a.op.shape.heads + own.head[q]) * Size + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < Size / 8; ++i) softmax.queries[i / 2][i % 2 * 2 + q] = busy ? at<Word>(from + 8 * i) : 0;
  }
  return own;
}

OUTRIDER_DEVICE void finish_queries(const Task& task, int warp_query, const LaneQueries& own, const auto& softmax,
                                    auto&& finish) {
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    const float total = lane_sum<4>(softmax.total[q]);
    if (warp_query + lane_index() / 4 + 8 * q < task.end_query) finish(softmax, q, own.row[q], own.head[q], total);
  }
}

struct NoMask {
  OUTRIDER_DEVICE Word operator()(int /*row*/, int /*first_key*/) const { return kAllLanes; }
};

// Calls finish(softmax, q, row, head, total) for each real query of this lane. keys_at(position) gives the first
// and the last key that a row sees, and mask(row, first key) may hide some of a tile's. A task that derives from Task
// may have its own locate() and prefetch_page().
template <int Size, int Parts, class Mask = NoMask>
OUTRIDER_DEVICE void run_task(const AttentionArguments& a, const auto& task, auto&& keys_at, auto&& finish,
                              Mask mask = {}) {
  const int warp_query = task.first_query + warp_index() / Parts * 16;
  const bool busy = warp_query < task.end_query;
  KeyPlace place = locate(task, 0);
#pragma unroll 1
  for (int nth = 0; nth < kStages - 1; ++nth) {
    const KeyPlace next = locate(task, nth + 1);
    if (!task.is_old(nth)) pdl_wait();
    request_tile<Size>(a, task, nth, place);
    place = next;
  }
  pdl_wait();

  Softmax<Size, Parts> softmax{.first_dimension = warp_index() % Parts * (Size / Parts)};
  const LaneQueries own = load_queries(a, task, warp_query, keys_at, softmax);
  for (int nth = 0; task.first_key(nth) <= task.last_position; ++nth) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    request_tile<Size>(a, task, nth + kStages - 1, place);
    place = locate(task, nth + kStages);
    // A quantised tile is loaded synchronously to be dequantised, so its page is prefetched into L2.
    if (a.op.cache_type != CacheType::F16 && nth % kPageTiles == 0)
      prefetch_page(a, task, nth / kPageTiles + kStages - 1);
    const int first_key = task.first_key(nth);
    if (busy) softmax.add_tile(nth % kStages, first_key, [&](int q) { return mask(own.row[q], first_key); });
  }
  finish_queries(task, warp_query, own, softmax, finish);
}

}  // namespace outrider::ops::cuda
