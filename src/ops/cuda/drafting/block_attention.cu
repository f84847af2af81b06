// A block drafter's attention, with the main loop of attention/. Drafts need no fixed order of sums, so the pages
// within the window go to only as many splits as fill the card.
#include <algorithm>

#include "ops/cuda/attention/attention_task.cuh"
#include "ops/cuda/drafting/drafting.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kParts = 2;
constexpr int kMostSplits = kWarp;

struct BlockArguments {
  AttentionArguments attention;  // with `splits` in place of kAttentionSplits
  BlockMask mask;
  int splits;

  OUTRIDER_DEVICE int first_page(const BoundSequence& block) const {
    return mask.first_key(block.start, block.start) / kPageTokens;
  }
  OUTRIDER_DEVICE int busy_splits(const BoundSequence& block) const {
    return min(splits, (block.start + block.row_count - 1) / kPageTokens - first_page(block) + 1);
  }
};

template <int Size>
__global__ void __launch_bounds__(kMaxWarps* kWarp) block_split_kernel(const __grid_constant__ BlockArguments b) {
  pdl_trigger();
  touch_arguments(b);
  const AttentionArguments& a = b.attention;
  const AttentionShape& shape = a.op.shape;
  const int split = block_index() % b.splits;
  const int head_of_step = block_index() / b.splits;
  const int share = static_cast<int>(blockIdx.y);  // of a block's queries for one key-value head
  if (head_of_step / shape.kv_heads >= a.step->counts.sequences) return pdl_wait();
  const BoundSequence& block = a.step->sequences[head_of_step / shape.kv_heads];
  const int own_queries = warp_count() / kParts * 16;
  const Task task{.pages = block.pages,
                  .start = block.start,
                  .kv_head = head_of_step % shape.kv_heads,
                  .first_row = block.first_row,
                  .first_position = block.start,
                  .first_query = share * own_queries,
                  .end_query = min((share + 1) * own_queries, block.row_count * (shape.heads / shape.kv_heads)),
                  .last_position = block.start + block.row_count - 1,
                  .first_page = b.first_page(block) + split,
                  .page_stride = b.splits};
  if (task.first_query >= task.end_query) return;  // the first share does the waiting
  if (split >= b.busy_splits(block)) return pdl_wait();
  const auto keys_at = [&](int position) {
    return int2{b.mask.first_key(task.start, position), b.mask.causal ? position : task.last_position};
  };
  prefetch_page(a, task, 0);
  run_task<Size, kParts>(a, task, keys_at, [&](const auto& softmax, int q, int row, int head, float total) {
    softmax.store_split(a, (row * shape.heads + head) * b.splits + split, q, total);
  });
}

// A warp adds up 64 dimensions of one query's splits.
__global__ void __maxnreg__(48) block_merge_kernel(const __grid_constant__ BlockArguments b) {
  pdl_trigger();
  constexpr int kBatch = 8;
  const AttentionArguments& a = b.attention;
  const int size = a.op.shape.head_size;
  const int row = block_index();
  const int column = 2 * (static_cast<int>(blockIdx.y) * thread_count() + thread_index());
  if (row >= a.step->counts.rows || column >= a.op.out.width) return pdl_wait();
  const int splits = b.busy_splits(a.step->sequences[a.step->rows[row].sequence]);
  const int first = (row * a.op.shape.heads + column / size) * b.splits;
  const float* own = a.split_values + static_cast<std::size_t>(first) * size + column % size;
  pdl_wait();
  std::array<float2, kBatch> values;
  const auto load_batch = [&](int from) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = from + i < splits ? at<float2>(own + (from + i) * size) : float2{};
  };
  const float2 weight = lane_index() < splits ? a.split_weights[first + lane_index()] : float2{kNoScore, 0};
  load_batch(0);
  const float share = exp2f(weight.x - lane_max(weight.x));
  const float factor = share / lane_sum(share * weight.y);
  float2 sum{};
  for (int from = 0; from < splits; from += kBatch) {
    if (from > 0) load_batch(from);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float own_factor = __shfl_sync(kAllLanes, factor, from + i);
      sum = {fmaf(own_factor, values[i].x, sum.x), fmaf(own_factor, values[i].y, sum.y)};
    }
  }
  at<Word>(operand_row(a.op.out, row) + column) = pack_halves(sum.x, sum.y);
}

AttentionArguments arguments_of(const Context& context, const Attention& op) {
  return {.step = context.step, .op = op, .head_bytes = head_page_bytes(op.shape.head_size, op.cache_type)};
}

}  // namespace

void CudaDrafting::apply(const CacheLayers& op) {
  prepare_attention(context_, arguments_of(context_, op.first), op.layers);
}

void CudaDrafting::apply(const BlockAttention& op) {
  constexpr int kMergeThreads = 128;
  const AttentionShape& shape = op.attention.shape;
  const int rows = context_.size.rows;
  // Drafted blocks are often shorter than they may be, so the grid suits the mean one. Longer ones get more shares.
  const auto queries_of = [&](int block_rows) {
    return std::min(block_rows, op.most_rows) * (shape.heads / shape.kv_heads);
  };
  const int usual_queries = queries_of(ceil_div(rows, context_.size.sequences));
  const int warps = usual_queries > 32 ? kMaxWarps : kMaxWarps / 2;
  const int share_queries = warps / kParts * 16;
  const int heads = context_.size.sequences * shape.kv_heads;
  const int tasks = heads * ceil_div(usual_queries, share_queries);
  // Few tasks get fewer splits, which leaves room on the SMs for the next kernels to start.
  const int places = context_.card.sm_count * (tasks * 16 <= context_.card.sm_count ? 2 : 3);
  BlockArguments b{arguments_of(context_, op.attention), op.mask, std::clamp(places / tasks, 1, kMostSplits)};

  const std::size_t queries = static_cast<std::size_t>(rows) * shape.heads;
  b.attention.queries = context_.scratch<half>(Scratch::Queries, queries * shape.head_size);
  b.attention.split_values = context_.scratch<float>(Scratch::SplitValues, queries * b.splits * shape.head_size);
  b.attention.split_weights = context_.scratch<float2>(Scratch::SplitWeights, queries * b.splits);
  prepare_attention(context_, b.attention);
  const auto larger = shape.head_size == 128 ? block_split_kernel<128> : block_split_kernel<256>;
  const int shared_bytes = kStages * 2 * kKeys * shape.head_size * static_cast<int>(sizeof(half));
  context_.launch(shape.head_size == 64 ? block_split_kernel<64> : larger,
                  {dim3(heads * b.splits, ceil_div(queries_of(rows), share_queries)), warps * kWarp, shared_bytes,
                   warps < kMaxWarps ? Footprint::Half : Footprint::Any},
                  b);
  context_.launch(
      block_merge_kernel,
      {dim3(rows, ceil_div(op.attention.out.width / 2, kMergeThreads)), kMergeThreads, 0, Footprint::Slight}, b);
}

}  // namespace outrider::ops::cuda
