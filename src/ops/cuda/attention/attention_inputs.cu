// Applies RMSNorm and RoPE to queries and keys, and writes keys and values to the KV cache as FP16 or Q8. One warp
// takes one head of one row, which has at most 256 dimensions.
#include "ops/cuda/attention/attention_inputs.cuh"
#include "ops/expert_arithmetic.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kWarps = 4;

// `first` counts values from the start of a head's part of a page.
OUTRIDER_DEVICE void store_quantised(std::byte* page, int first, const float* values, int size) {
  static_assert(kCacheBlock == kWarp);
  auto* scales = reinterpret_cast<half*>(page + kPageTokens * size);
#pragma unroll 1
  for (int i = lane_index(); i < size; i += kWarp) {
    const float largest = lane_max(fabsf(values[i]));
    page[first + i] = static_cast<std::byte>(quantise_input(values[i], largest));
    if (lane_index() == 0) scales[(first + i) / kCacheBlock] = to_half(input_scale(largest));
  }
}

__global__ void __launch_bounds__(kWarps* kWarp) prepare_kernel(const __grid_constant__ AttentionArguments a) {
  __shared__ std::array<std::array<float, kLargestHead>, kWarps> heads;
  const AttentionShape& shape = a.op.shape;
  const int row = block_index();
  const int lane = lane_index();
  const int query_heads = a.op.cache_only ? 0 : shape.heads;
  const int head = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  const int cache_head = head - query_heads;
  const int layer = static_cast<int>(blockIdx.z);
  pdl_trigger();
  touch_arguments(a);
  if (row >= a.step->counts.rows || cache_head >= 2 * shape.kv_heads) return pdl_wait();

  const bool is_query = cache_head < 0;
  const bool is_value = cache_head >= shape.kv_heads;
  const BoundSequence& sequence = a.step->sequences[a.step->rows[row].sequence];
  const float* from =
      a.projected(row * static_cast<int>(gridDim.z) + layer) +
      (is_query ? head * shape.head_size * (shape.gated ? 2 : 1) : a.query_columns() + cache_head * shape.head_size);
  const int index = sequence.start + row - sequence.first_row;
  std::byte* rows = is_query ? reinterpret_cast<std::byte*>(a.queries)
                             : a.cached(sequence.pages[index / kPageTokens], 2 * shape.kv_heads * layer + cache_head);
  const int first = (is_query ? row * shape.heads + head : index % kPageTokens) * shape.head_size;
  const float* own_norm = is_query ? a.op.query_norm : a.op.key_norm;
  const float* norm = is_value ? nullptr : own_norm;
  const int pairs = is_value ? 0 : shape.rotary_size / 2;
  const RowData& own = a.step->rows[row];
  const auto rope = [&](int pair) { return pair < pairs ? rope_turn(a.op, own, pair) : float2{}; };
  const float2 first_rope = rope(lane);
  const HeadPart weights = norm != nullptr ? load_head(norm + layer * shape.head_size, shape.head_size) : HeadPart{};
  pdl_wait();

  HeadPart x = load_head(from, shape.head_size);
  if (norm != nullptr) normalise_head(x, weights, shape.head_size, a.op.epsilon);
  float* values = heads[warp_index()].data();
#pragma unroll
  for (int i = 0; i < kLargestHead / kWarp; ++i) values[i * kWarp + lane] = x[i];
  __syncwarp();
  for (int pair = lane; pair < pairs; pair += kWarp) {
    rotate(values[shape.rotate_neighbours ? 2 * pair : pair],
           values[shape.rotate_neighbours ? 2 * pair + 1 : pair + pairs], pair == lane ? first_rope : rope(pair));
  }
  __syncwarp();
  if (!is_query && a.op.cache_type == CacheType::Q8) return store_quantised(rows, first, values, shape.head_size);
  half* to = reinterpret_cast<half*>(rows) + first;
  for (int i = 2 * lane; i < shape.head_size; i += 2 * kWarp) at<Word>(to + i) = pack_halves(values[i], values[i + 1]);
}

}  // namespace

void prepare_attention(Context& context, const AttentionArguments& arguments, int layers) {
  const Attention& op = arguments.op;
  const int heads = (op.cache_only ? 0 : op.shape.heads) + 2 * op.shape.kv_heads;
  context.launch(prepare_kernel,
                 {dim3(context.size.rows, ceil_div(heads, kWarps), layers), kWarps * kWarp, 0, Footprint::Slight},
                 arguments);
}

}  // namespace outrider::ops::cuda
