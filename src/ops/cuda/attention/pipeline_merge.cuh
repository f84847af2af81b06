// Merges the results that pipeline.cuh left for a query's splits, and applies the gate. Each dimension adds its splits
// in order, so the variants give the same bits. They differ in how many warps share a query, and how many loads a lane
// has in flight.
#pragma once

#include "ops/cuda/attention/pipeline_task.cuh"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda::pipeline {

inline constexpr int kMergeWarps = 4;

template <int Words>
struct alignas(Words * sizeof(Word)) HalfPairs : std::array<Word, Words> {};

// `place` counts a head's dimensions in the order of prefill_column(), as the splits' results have them.
template <int Words>
OUTRIDER_DEVICE std::array<float2, Words> load_gates(const AttentionArguments& a, int row, int head, int place) {
  std::array<float2, Words> gates;
#pragma unroll
  for (int w = 0; w < Words; ++w) {
    const float* from = a.gate(row, head) + prefill_column(place + 2 * w);
    gates[w] = a.op.shape.gated ? at<float2>(from) : float2{INFINITY, INFINITY};
  }
  return gates;
}

template <bool Tree, int Words>
OUTRIDER_DEVICE void store_gated(half* out, int place, const std::array<float2, Words>& sums, float total,
                                 const std::array<float2, Words>& gates) {
  const float factor = total > 0 ? __frcp_rn(total) : 0;
  HalfPairs<Words> gated;
#pragma unroll
  for (int w = 0; w < Words; ++w) {
    gated[w] = pack_halves(sums[w].x * factor * sigmoid(gates[w].x), sums[w].y * factor * sigmoid(gates[w].y));
    if constexpr (Tree) at<Word>(out + prefill_column(place + 2 * w)) = gated[w];
  }
  if constexpr (!Tree) at<HalfPairs<Words>>(out + place) = gated;
}

// A lane has `Words` pairs of dimensions, and loads `Batch` splits at once.
template <class Schedule, int Words, int Batch>
__global__ void __launch_bounds__(kMergeWarps* kWarp) merge_kernel(const __grid_constant__ Arguments a) {
  constexpr int kShares = ceil_div(Schedule::kSplits, kWarp);
  constexpr int kParts = kHeadSize / (2 * Words * kWarp);
  constexpr int kRun = 8;  // the splits are skipped in runs of so many
  static_assert(kWarp % Batch == 0);
  using Pairs = HalfPairs<Words>;
  const AttentionArguments& attention = a.attention;
  if constexpr (Schedule::kTree) pdl_trigger();
  touch_arguments(a);
  const int lane = lane_index();
  const int warp = block_index() * warp_count() + warp_index();
  const int query = warp / kParts;
  const int row = query / attention.op.shape.heads;
  const int head = query % attention.op.shape.heads;
  const int place = (warp % kParts * kWarp + lane) * 2 * Words;
  const int position = attention.step->rows[min(row, kMaxPrefillRows - 1)].position;
  const int splits = row < attention.step->counts.rows ? Schedule::splits_at(position) : 0;
  pdl_wait();
  if constexpr (!Schedule::kTree) pdl_trigger();
  if (splits == 0) return;

  std::array<float2, kShares> weights;
#pragma unroll
  for (int i = 0; i < kShares; ++i) {
    const int split = i * kWarp + lane;
    weights[i] = split < splits ? a.weights[query * Schedule::kSplits + split] : float2{kNoScore, 0};
  }
  const std::array<float2, Words> gates = load_gates<Words>(attention, row, head, place);
  std::array<Pairs, Batch> values;
  const auto load_batch = [&](int first) {
    const half* from = a.split_values(first, query) + place;
#pragma unroll
    for (int i = 0; i < Batch; ++i, from += a.queries * kHeadSize) {
      if (i % kRun == 0 && first + i >= splits) break;
      values[i] = first + i < splits ? at<Pairs>(from) : Pairs{};
    }
  };
  load_batch(0);

  float largest = kNoScore;
#pragma unroll
  for (const float2 weight : weights) largest = fmaxf(largest, weight.x);
  largest = key_value(__reduce_max_sync(kAllLanes, ordered_key(largest)));
  std::array<float, kShares> shares;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kShares; ++i) total += shares[i] = fast_exp2(weights[i].x - largest) * weights[i].y;
  total = lane_sum(total);

  std::array<float2, Words> sums{};
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      if (i % kRun == 0 && first + i >= splits) break;
      const float share = __shfl_sync(kAllLanes, shares[0], first + i);
#pragma unroll
      for (int w = 0; w < Words; ++w) {
        const float2 pair = __half22float2(as_halves(values[i][w]));
        sums[w] = {fmaf(share, pair.x, sums[w].x), fmaf(share, pair.y, sums[w].y)};
      }
    }
    if (first += Batch; Batch == Schedule::kSplits || first >= splits) break;
    load_batch(first);
#pragma unroll
    for (int i = 0; i + 1 < kShares; ++i) shares[i] = first % kWarp == 0 ? shares[i + 1] : shares[i];
  }

  store_gated<Schedule::kTree, Words>(operand_row(attention.op.out, row) + head * kHeadSize, place, sums, total, gates);
}

// Few warps get a block each, which spreads their loads over the SMs.
template <class Schedule, int Words, int Batch>
void launch_merge(Context& context, const Arguments& a) {
  const int warps = a.queries * kHeadSize / (2 * Words * kWarp);
  const int together = std::min(kMergeWarps, ceil_div(warps, context.card.sm_count));
  context.launch(merge_kernel<Schedule, Words, Batch>,
                 {dim3(ceil_div(warps, together)), together * kWarp, 0, Footprint::Slight}, a);
}

}  // namespace outrider::ops::cuda::pipeline
