// Prefill's attention on Hopper. A task of pipeline.cuh is 128 neighbouring queries of a sequence with one split of
// their keys, so a few rows after a long prefix still fill the card. A second kernel merges each query's splits.
#include <algorithm>

#include "ops/cuda/attention/pipeline.cuh"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace pipeline {

constexpr int kTaskQueries = 2 * kGroupQueries;

constexpr int splits_at(int position) {
  return std::min(position / (kPrefillRuns.pages * kPageTokens) + 1, int{kPrefillSplits});
}

// For each KV head. An item is no task if its rows end before its split.
constexpr int items_of(const BoundSequence& sequence, int ratio) {
  return ceil_div(sequence.row_count * ratio, kTaskQueries) * splits_at(sequence.start + sequence.row_count - 1);
}

struct PrefillSchedule {
  using Inputs = PreparedInputs<false>;
  static constexpr bool kTree = false;
  static constexpr int kGroups = 2;
  static constexpr PageRuns kRuns = kPrefillRuns;
  static constexpr int kSplits = kPrefillSplits;
  static constexpr int kHeldSteps = 8;
  static constexpr bool kOverlaps = true;
  static constexpr bool kTakesTurns = true;

  bool started = false;
  int sequence = 0;
  int first_item = 0;  // of that sequence

  // Each item is followed by one ticket, so the counter is back at 0 when the kernel ends.
  OUTRIDER_DEVICE int next_item(const Arguments& a) {
    if (started) return static_cast<int>(gridDim.x + atomicInc(a.tickets, a.items - 1));
    started = true;
    return block_index();
  }

  // A sequence's longest tasks come first: its first splits, and in each its last rows.
  OUTRIDER_DEVICE void find_next(const Arguments& a, Task& task) {
    if (lane_index() != 0) return;
    const int kv_heads = a.attention.op.shape.kv_heads;
    task.pages = 0;
    for (int item = 0; task.pages == 0 && (item = next_item(a)) < a.items;) {
      const BoundSequence* own = &a.attention.step->sequences[sequence];
      for (; item / kv_heads >= first_item + items_of(*own, a.ratio); ++sequence)
        first_item += items_of(*own++, a.ratio);
      const int tiles = ceil_div(own->row_count * a.ratio, kTaskQueries);
      const int index = item / kv_heads - first_item;
      task.group.pages = own->pages;
      task.group.first_position = own->start;
      task.split = index / tiles;
      task.first_page = task.split * kRuns.pages;
      task.kv_head = item % kv_heads;
      task.first_row = own->first_row;
      task.first_query = (tiles - 1 - index % tiles) * kTaskQueries;
      task.end_query = min(task.first_query + kTaskQueries, own->row_count * a.ratio);
      task.first_masked_key = own->start + task.first_query / a.ratio + 1;
      task.pages = pages_in_runs(kRuns, task.first_page, (own->start + (task.end_query - 1) / a.ratio) / kPageTokens);
    }
  }
};

constexpr int kMergeWarps = 8;

// A warp merges one query, and a lane has eight of its dimensions in the order of prefill_column().
__global__ void __launch_bounds__(kMergeWarps* kWarp) prefill_merge_kernel(const __grid_constant__ Arguments a) {
  const AttentionArguments& attention = a.attention;
  const int query = min(block_index() * kMergeWarps + warp_index(), a.queries - 1);
  const int row = query / attention.op.shape.heads;
  const int head = query % attention.op.shape.heads;
  const int lane = lane_index();
  const int splits = splits_at(attention.step->rows[row].position);
  pdl_wait();
  pdl_trigger();
  const float2 weight = lane < splits ? a.weights[query * kPrefillSplits + lane] : float2{kNoScore, 0};
  std::array<Fragment, kPrefillSplits> values{};
#pragma unroll
  for (int split = 0; split < kPrefillSplits; ++split) {
    if (split < splits)
      at<uint4>(&values[split]) = at<uint4>(a.split_values(query * kPrefillSplits + split) + 8 * lane);
  }
  std::array<float2, 4> gates;
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const float* from = attention.gate(row, head) + lane / 4 * 32 + 8 * n + lane % 4 * 2;
    gates[n] = attention.op.shape.gated ? at<float2>(from) : float2{INFINITY, INFINITY};
  }
  const float share = fast_exp2(weight.x - lane_max<kPrefillSplits>(weight.x)) * weight.y;
  const float total = lane_sum<kPrefillSplits>(share);
  const float own_factor = total > 0 ? share / total : 0;
  std::array<float2, 4> sums{};
#pragma unroll
  for (int split = 0; split < kPrefillSplits; ++split) {
    if (split >= splits) break;
    const float factor = __shfl_sync(kAllLanes, own_factor, split);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 pair = __half22float2(as_halves(values[split][n]));
      sums[n] = {fmaf(factor, pair.x, sums[n].x), fmaf(factor, pair.y, sums[n].y)};
    }
  }
  const auto gated = [&](int n) {
    return pack_halves(sums[n].x * sigmoid(gates[n].x), sums[n].y * sigmoid(gates[n].y));
  };
  at<uint4>(operand_row(attention.op.out, row) + head * kHeadSize + 8 * lane) = {gated(0), gated(1), gated(2),
                                                                                 gated(3)};
}

}  // namespace pipeline

void attend_prefill_pipelined(Context& context, const AttentionArguments& attention) {
  using namespace pipeline;
  Arguments a = arguments_for(context, attention, kPrefillSplits);
  for (const BoundSequence& sequence : context.host_step->sequences) {
    a.items += items_of(sequence, a.ratio) * attention.op.shape.kv_heads;
  }
  prepare_attention(context, attention);
  a.tickets = context.scratch<Word>(Scratch::AttentionTickets, 1);
  a.query_bytes = kTaskQueries / 8 * kEightQueriesBytes;
  a.slots = (context.card.shared_bytes - shared_bytes(a)) / kSlotBytes;
  context.launch(split_kernel<PrefillSchedule>,
                 {dim3(std::min(a.items, context.card.sm_count)), 3 * kGroupThreads, shared_bytes(a)}, a);
  context.launch(prefill_merge_kernel, {dim3(ceil_div(a.queries, kMergeWarps)), kMergeWarps * kWarp}, a);
}

}  // namespace outrider::ops::cuda
