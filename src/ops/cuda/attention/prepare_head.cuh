// Applies RMSNorm and RoPE to one head of one row, and stores it among the queries or in the KV cache. A warp does
// this.
#pragma once

#include "ops/cuda/attention/attention_inputs.cuh"
#include "ops/expert_arithmetic.h"
#include "ops/four_bit_cache.h"

namespace outrider::ops::cuda {

inline constexpr int kPrepareWarps = 4;
using SharedHeads = std::array<std::array<float, kLargestHead>, kPrepareWarps>;

// In these two, `first` counts values from the start of a head's part of a page.
OUTRIDER_DEVICE void store_eight_bits(std::byte* page, int first, const float* values, int size) {
  static_assert(kCacheBlock == kWarp);
  auto* scales = reinterpret_cast<half*>(page + kPageTokens * size);
#pragma unroll 1
  for (int i = lane_index(); i < size; i += kWarp) {
    const float largest = lane_max(fabsf(values[i]));
    page[first + i] = static_cast<std::byte>(quantise_input(values[i], largest));
    if (lane_index() == 0) scales[(first + i) / kCacheBlock] = to_half(input_scale(largest));
  }
}

OUTRIDER_DEVICE void store_four_bits(std::byte* page, int first, const float* values, int size) {
  const int own = lane_index() * kCacheBlock;
  if (own >= size) return;
  std::array<float, kCacheBlock> block;
#pragma unroll
  for (int i = 0; i < kCacheBlock; ++i) block[i] = values[own + i];
  alignas(16) std::array<std::uint8_t, kFourBitBytes> bytes;
  const float step = round_to_four_bits(block.data(), bytes.data());
  at<uint4>(page + (first + own) / 2) = std::bit_cast<uint4>(bytes);
  reinterpret_cast<half*>(page + kPageTokens * size / 2)[(first + own) / kCacheBlock] = to_half(step);
}

// Leaves the head in `values`, with its first `pairs` turned. rope(pair) gives a turn, and `first_rope` is rope(lane).
OUTRIDER_DEVICE void turn_head(const HeadPart& x, const AttentionShape& shape, int pairs, float2 first_rope,
                               auto&& rope, float* values) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kLargestHead / kWarp; ++i) values[i * kWarp + lane] = x[i];
  __syncwarp();
  for (int pair = lane; pair < pairs; pair += kWarp) {
    rotate(values[shape.rotate_neighbours ? 2 * pair : pair],
           values[shape.rotate_neighbours ? 2 * pair + 1 : pair + pairs], pair == lane ? first_rope : rope(pair));
  }
  __syncwarp();
}

OUTRIDER_DEVICE void store_halves(half* to, const float* values, int size) {
  for (int i = 2 * lane_index(); i < size; i += 2 * kWarp) at<Word>(to + i) = pack_halves(values[i], values[i + 1]);
}

// Heads count from the queries on, through the keys and the values. `a` is AttentionArguments or derives from them.
// It calls pdl_wait(). The Q4 cache has an instance of its own, since its rounding needs more registers.
template <bool FourBits>
OUTRIDER_DEVICE void prepare_head(const auto& a, int row, int head, float* values) {
  const AttentionShape& shape = a.op.shape;
  const int layer = static_cast<int>(blockIdx.z);
  const int cache_head = head - (a.op.cache_only ? 0 : shape.heads);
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
  const float2 first_rope = rope(lane_index());
  const HeadPart weights = norm != nullptr ? load_head(norm + layer * shape.head_size, shape.head_size) : HeadPart{};
  pdl_wait();

  HeadPart x = load_head(from, shape.head_size);
  if (norm != nullptr) normalise_head(x, weights, shape.head_size, a.op.epsilon);
  turn_head(x, shape, pairs, first_rope, rope, values);
  if constexpr (FourBits) {
    for (int distance = 1; !is_value && distance < shape.head_size; distance *= 2) {
      for (int step = lane_index(); step < shape.head_size / 2; step += kWarp) {
        hadamard_step(values, shape.head_size, distance, step);
      }
      __syncwarp();
    }
    if (!is_query) return store_four_bits(rows, first, values, shape.head_size);
  } else if (!is_query && a.op.cache_type == CacheType::Q8) {
    return store_eight_bits(rows, first, values, shape.head_size);
  }
  store_halves(reinterpret_cast<half*>(rows) + first, values, shape.head_size);
}

}  // namespace outrider::ops::cuda
