// Warp and block reductions, each in a fixed order, and the activation functions.
#pragma once

#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda {

// Sums over each group of `Lanes` neighbouring lanes, and gives the result to all of them.
template <int Lanes = kWarp>
OUTRIDER_DEVICE float lane_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <int Lanes = kWarp>
OUTRIDER_DEVICE float lane_max(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// An inclusive prefix sum over the warp.
OUTRIDER_DEVICE auto running_sum(auto value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const auto below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

OUTRIDER_DEVICE float block_sum(float value) {
  __shared__ std::array<float, kWarp> partial;
  value = lane_sum(value);
  __syncthreads();
  if (lane_index() == 0) partial[thread_index() / kWarp] = value;
  __syncthreads();
  return lane_sum(lane_index() < warp_count() ? partial[lane_index()] : 0.0F);
}

// Maps floats to unsigned integers in the same order, for integer reductions and radix selection.
OUTRIDER_DEVICE Word ordered_key(float value) {
  const Word bits = __float_as_uint(value + 0.0F);  // the sum turns -0 into 0
  return bits ^ (static_cast<Word>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

OUTRIDER_DEVICE float key_value(Word key) { return __uint_as_float((key >> 31) != 0 ? key ^ 0x80000000U : ~key); }

OUTRIDER_DEVICE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

OUTRIDER_DEVICE float4 scaled(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

OUTRIDER_DEVICE float inverse_rms(float squares, int count, float epsilon) {
  return 1.0F / sqrtf(squares / static_cast<float>(count) + epsilon);
}

OUTRIDER_DEVICE float sigmoid(float x) { return __fdividef(1.0F, 1.0F + __expf(-x)); }
OUTRIDER_DEVICE float silu(float x) { return x * sigmoid(x); }
OUTRIDER_DEVICE float softplus(float x) { return x > 20.0F ? x : log1pf(expf(x)); }

}  // namespace outrider::ops::cuda
