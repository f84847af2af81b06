#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/step.h"
#include "ops/tensors.h"

namespace outrider::ops {

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;                // query head j reads KV head j / (heads / kv_heads)
  int head_size = 0;               // 64, 128 or 256
  int rotary_size = 0;             // the first dimensions of a head, which are rotated
  bool rotate_neighbours = false;  // pairs are (2p, 2p + 1) rather than (p, p + rotary_size / 2)
  bool gated = false;              // each query head is followed by as many gate values
  int whole_group = 0;             // if ranks share the heads, the whole model's query heads for each KV head

  // Where kernels differ in their bits, this chooses between them.
  [[nodiscard]] constexpr int path_group() const { return whole_group > 0 ? whole_group : heads / kv_heads; }
};

// Q8 rounds each block of kCacheBlock values to levels from -127 to 127 and an FP16 step, max|x| / 127.
// Q4 has levels from -8 to 7, which ops/four_bit_cache.h chooses and packs, and it rotates keys and queries first.
// What is attended to is level * step, rounded to FP16.
enum class CacheType : std::uint8_t { F16, Q8, Q4 };
inline constexpr int kCacheBlock = 32;

// What so many values take, without their steps.
constexpr int cached_bytes(int values, CacheType type) {
  if (type == CacheType::F16) return 2 * values;
  return type == CacheType::Q8 ? values : values / 2;
}

// One head's keys, or its values, in a cache page: FP16 [kPageTokens][head_size], or the levels likewise and then
// their steps.
constexpr int head_page_bytes(int head_size, CacheType type) {
  return kPageTokens * (cached_bytes(head_size, type) + (type == CacheType::F16 ? 0 : 2 * head_size / kCacheBlock));
}

// One layer's part of a cache page is [keys, values][kv_heads] of those.
constexpr std::size_t layer_page_bytes(const AttentionShape& shape, CacheType type = CacheType::F16) {
  return std::size_t{2} * shape.kv_heads * head_page_bytes(shape.head_size, type);
}

// Norms and rotates queries and keys, caches keys and values, and lets each row attend to the cache below its
// sequence's start, to its ancestors and to itself, at scale head_size^-0.5. out = attention * sigmoid(gate).
struct Attention {
  AttentionShape shape;
  const float* projected = nullptr;   // [rows, queries (with gates) | keys | values]
  const float* query_norm = nullptr;  // [head_size]; both norms or neither
  const float* key_norm = nullptr;
  float epsilon = 0;
  float rope_scale = 1;  // multiplies RoPE's cosines and sines: YaRN's attention factor, which goes with `frequencies`
  const float* frequencies = nullptr;  // [rotary_size / 2]; pair p turns by the FP32 product position * frequencies[p]
  std::size_t page_bytes = 0;          // from one page to the next
  std::size_t page_offset = 0;         // of this layer in a page
  int first_key = 0;                   // earlier positions are never attended to; every attending row is at or past it
  bool cache_only = false;             // `projected` holds keys | values alone, and `out` is not written
  CacheType cache_type = CacheType::F16;
  Operand out;
};

}  // namespace outrider::ops
