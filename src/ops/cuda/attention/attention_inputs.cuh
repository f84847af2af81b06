// The arithmetic of a head's RMSNorm and RoPE, for both kernels that apply them. A warp takes one head of at most 256
// dimensions, and a lane has every 32nd.
#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {

inline constexpr int kLargestHead = 256;
using HeadPart = std::array<float, kLargestHead / kWarp>;

OUTRIDER_DEVICE HeadPart load_head(const float* from, int size = kLargestHead) {
  HeadPart x;
#pragma unroll
  for (int i = 0; i < kLargestHead / kWarp; ++i) x[i] = i * kWarp < size ? from[i * kWarp + lane_index()] : 0;
  return x;
}

OUTRIDER_DEVICE void normalise_head(HeadPart& x, const HeadPart& weights, int size, float epsilon) {
  float squares = 0;
#pragma unroll
  for (const float value : x) squares = fmaf(value, value, squares);
  // The size is a power of two, so the product is exact.
  const float factor = rsqrtf(fmaf(lane_sum(squares), __frcp_rn(static_cast<float>(size)), epsilon));
#pragma unroll
  for (int i = 0; i < kLargestHead / kWarp; ++i) x[i] = x[i] * factor * weights[i];
}

// The cosine and sine by which a pair of dimensions turns.
OUTRIDER_DEVICE float2 rope_turn(const Attention& op, const RowData& row, int pair) {
  float2 unit;
  sincosf(static_cast<float>(row.position + row.rope_offsets[pair % 3]) * op.frequencies[pair], &unit.y, &unit.x);
  return {unit.x * op.rope_scale, unit.y * op.rope_scale};
}

OUTRIDER_DEVICE void rotate(float& first, float& second, float2 turn) {
  const float rotated = fmaf(first, turn.x, -second * turn.y);
  second = fmaf(second, turn.x, first * turn.y);
  first = rotated;
}

}  // namespace outrider::ops::cuda
