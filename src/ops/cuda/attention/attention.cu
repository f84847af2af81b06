// Flash attention over the paged KV cache. A query is one head of one row, and a warp takes 16 queries that share a KV
// head. A tree step splits the keys by page, as Flash-Decoding does, and a second kernel merges the splits.
// Key tiles start at fixed positions, and a fully masked tile changes no bit of a query. On Hopper, pipeline.cuh takes
// the heads of 256 with an FP16 cache.
#include <algorithm>
#include <stdexcept>

#include "ops/cuda/attention/attention_task.cuh"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

OUTRIDER_DEVICE Task tree_task(const AttentionArguments& a, int item) {
  const StepData& step = *a.step;
  const int split = item / a.op.shape.kv_heads;
  int earlier = 0;
  for (int i = lane_index(); i < step.counts.chains; i += kWarp) earlier += step.chains[i].first_split <= split ? 1 : 0;
  const Chain& chain = step.chains[__reduce_add_sync(kAllLanes, earlier) - 1];
  const int position = step.rows[chain.first_row].position;
  return {.pages = step.sequences[chain.sequence].pages,
          .path = chain.path.data(),
          .start = step.sequences[chain.sequence].start,
          .kv_head = item % a.op.shape.kv_heads,
          .first_row = chain.first_row,
          .first_position = position,
          .end_query = chain.row_count * (a.op.shape.heads / a.op.shape.kv_heads),
          .last_position = position + chain.row_count - 1,
          .first_page = (chain.first_page + split - chain.first_split) & (kAttentionSplits - 1),
          .page_stride = kAttentionSplits};
}

// A limit of 168 registers leaves room on the SM for the two kernels that follow.
template <int Size, int Parts>
__global__ void __maxnreg__(Parts == 4 ? 168 : 255) split_kernel(const __grid_constant__ AttentionArguments a) {
  pdl_trigger();
  touch_arguments(a);
  const int items = a.step->counts.splits * a.op.shape.kv_heads;
  for (int item = block_index(); item < items; item += static_cast<int>(gridDim.x)) {
    const Task task = tree_task(a, item);
    prefetch_page(a, task, 0);
    run_task<Size, Parts>(a, task, causal(a), [&](const auto& softmax, int q, int row, int head, float total) {
      softmax.store_split(a, (row * a.op.shape.heads + head) * kAttentionSplits + task.first_page, q, total);
    });
    __syncthreads();
  }
  pdl_wait();
}

// Merges one query's splits, with a thread for each dimension.
__global__ void __maxnreg__(40) merge_kernel(const __grid_constant__ AttentionArguments a) {
  const bool has_room = gridDim.x <= 4;
  if (has_room) pdl_trigger();
  touch_arguments(a);
  constexpr int kBatch = 8;
  static_assert(kAttentionSplits == 2 * kWarp);
  const int row = block_index();
  const int head = static_cast<int>(blockIdx.y);
  const int size = a.op.shape.head_size;
  const bool real = row < a.step->counts.rows;
  const int splits = min(kAttentionSplits, a.step->rows[row].position / kPageTokens + 1);
  pdl_wait();
  pdl_trigger();  // by now every SM has room for the next kernel
  if (!real) return;
  const std::size_t first = static_cast<std::size_t>(row * a.op.shape.heads + head) * kAttentionSplits;
  const auto weight_of = [&](int split) {
    return split < splits ? a.split_weights[first + split] : float2{kNoScore, 0};
  };
  std::array<float, kBatch> values;
  const auto load_batch = [&](int from) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      values[i] = from + i < splits ? a.split_values[(first + from + i) * size + thread_index()] : 0;
    }
  };
  const float2 low = weight_of(lane_index());
  const float2 high = weight_of(lane_index() + kWarp);
  const float gate = a.op.shape.gated ? a.gate(row, head)[thread_index()] : INFINITY;
  load_batch(0);
  const float largest = lane_max(fmaxf(low.x, high.x));
  const float2 shares{exp2f(low.x - largest), exp2f(high.x - largest)};
  const float total = lane_sum(fmaf(shares.x, low.y, shares.y * high.y));
  float sum = 0;
  for (int from = 0; from < splits; from += kBatch) {
    if (from > 0) load_batch(from);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      sum = fmaf(__shfl_sync(kAllLanes, from < kWarp ? shares.x : shares.y, from + i), values[i], sum);
    }
  }
  operand_row(a.op.out, row)[head * size + thread_index()] = to_half(total > 0 ? sum / total * sigmoid(gate) : 0);
}

template <int Size>
void launch_attention(Context& context, const AttentionArguments& a) {
  constexpr int kSharedBytes = kStages * 2 * kKeys * Size * sizeof(half);
  const AttentionShape& shape = a.op.shape;
  const int ratio = shape.heads / shape.kv_heads;
  const int rows = context.size.rows;
  const int query_blocks = ceil_div(ratio * std::min(rows, kChainRows), 16);
  const int blocks = context.card.sm_count * (rows > kChainRows ? 2 : 1);
  const auto launch = [&](auto kernel, int warps) {
    context.launch(kernel, {dim3(blocks), warps * kWarp, kSharedBytes, warps == 4 ? Footprint::Half : Footprint::Any},
                   a);
  };
  if (query_blocks == 1) {
    launch(split_kernel<Size, 4>, 4);
  } else if (query_blocks <= 4) {
    launch(split_kernel<Size, 2>, query_blocks == 2 ? 4 : kMaxWarps);
  } else {
    launch(split_kernel<Size, 1>, kMaxWarps);
  }
  context.launch(merge_kernel, {dim3(rows, shape.heads), Size, 0, Footprint::Slight}, a);
}

}  // namespace

void attend(Context& context, const Attention& op) {
  const AttentionShape& shape = op.shape;
  if (shape.heads / shape.kv_heads * kChainRows > kMaxWarps * 16) {
    throw std::invalid_argument("the GPU supports at most 16 query heads for each key-value head");
  }
  AttentionArguments arguments{
      .step = context.step, .op = op, .head_bytes = head_page_bytes(shape.head_size, op.cache_type)};
  if (op.cache_only) return prepare_attention(context, arguments);
  const std::size_t queries = static_cast<std::size_t>(context.size.rows) * shape.heads;
  arguments.queries = context.scratch<half>(Scratch::Queries, queries * shape.head_size);
  if (context.card.has_wgmma && shape.head_size == 256 && op.cache_type == CacheType::F16 &&
      (context.is_prefill() || shape.path_group() <= 8)) {
    return context.is_prefill() ? attend_prefill_pipelined(context, arguments)
                                : attend_tree_pipelined(context, arguments);
  }
  if (!context.is_prefill()) {
    arguments.split_values = context.scratch<float>(Scratch::SplitValues, queries * kAttentionSplits * shape.head_size);
    arguments.split_weights = context.scratch<float2>(Scratch::SplitWeights, queries * kAttentionSplits);
  }
  prepare_attention(context, arguments);
  if (context.is_prefill()) return attend_prefill(context, arguments);
  if (shape.head_size == 64) return launch_attention<64>(context, arguments);
  if (shape.head_size == 128) return launch_attention<128>(context, arguments);
  launch_attention<256>(context, arguments);
}

}  // namespace outrider::ops::cuda
