// Applies RMSNorm and RoPE to queries and keys, and writes keys and values to the KV cache as FP16 or Q8. One warp
// takes one head of one row, which has at most 256 dimensions.
#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/expert_arithmetic.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLargestHead = 256;
constexpr int kPerLane = kLargestHead / kWarp;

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
  const auto rope = [&](int pair) {
    float2 unit{};
    const auto position = static_cast<float>(own.position + own.rope_offsets[pair % 3]);
    if (pair < pairs) sincosf(position * a.op.frequencies[pair], &unit.y, &unit.x);
    return float2{unit.x * a.op.rope_scale, unit.y * a.op.rope_scale};
  };
  const float2 first_rope = rope(lane);
  std::array<float, kPerLane> weights;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    weights[i] = norm != nullptr && i * kWarp < shape.head_size ? norm[layer * shape.head_size + i * kWarp + lane] : 1;
  pdl_wait();

  std::array<float, kPerLane> x;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) x[i] = i * kWarp < shape.head_size ? from[i * kWarp + lane] : 0;
#pragma unroll
  for (const float value : x) squares = fmaf(value, value, squares);
  const float factor = norm != nullptr ? inverse_rms(lane_sum(squares), shape.head_size, a.op.epsilon) : 1;
  float* values = heads[warp_index()].data();
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) values[i * kWarp + lane] = x[i] * factor * weights[i];
  __syncwarp();
  for (int pair = lane; pair < pairs; pair += kWarp) {
    const float2 unit = pair == lane ? first_rope : rope(pair);
    float& first = values[shape.rotate_neighbours ? 2 * pair : pair];
    float& second = values[shape.rotate_neighbours ? 2 * pair + 1 : pair + pairs];
    const float rotated = fmaf(first, unit.x, -second * unit.y);
    second = fmaf(second, unit.x, first * unit.y);
    first = rotated;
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
