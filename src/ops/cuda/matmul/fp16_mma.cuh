// One warp multiplies a chunk of a weight tile with groups of 8 FP16 rows, by m16n8k16 MMAs. Of each 32 columns, lane
// 4g + t loads columns 8t to 8t + 7 of row g as one aligned uint4, which matches the weights' order in tiles/layout.h.
#pragma once

#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {

// A lane holds this much of one group's inputs for one chunk.
template <WeightType Type>
using HalfInputs = std::array<uint4, chunk_columns(Type) / 32>;

// `row` is row lane / 4 of the group; lanes without a row point at any other.
OUTRIDER_DEVICE const uint4* lane_part(const half* row) {
  return reinterpret_cast<const uint4*>(row) + lane_index() % 4;
}

template <WeightType Type>
OUTRIDER_DEVICE uint4 load_block(const uint4* part, int chunk, int block) {
  return (part + static_cast<unsigned>(chunk) * (chunk_columns(Type) / 8))[4 * block];
}

template <WeightType Type>
OUTRIDER_DEVICE HalfInputs<Type> load_halves(const uint4* part, int chunk) {
  HalfInputs<Type> inputs;
#pragma unroll
  for (int block = 0; block < chunk_columns(Type) / 32; ++block) inputs[block] = load_block<Type>(part, chunk, block);
  return inputs;
}

// With two accumulators an MMA need not wait for the previous one, but the large-M kernel could not match those bits.
enum class Chains : std::uint8_t { One, Two };

template <WeightType Type, Chains Count, class Codec, std::size_t Groups>
OUTRIDER_DEVICE void add_chunk(std::array<Sums, Groups>& sums, const std::byte* chunk, auto&& input) {
  std::array<Sums, Groups> other{};
#pragma unroll
  for (int block = 0; block < chunk_columns(Type) / 32; ++block) {
    const auto [first, second] = fragments(Codec(chunk, block / 2, lane_index()), block % 2);
#pragma unroll
    for (std::size_t n = 0; n < Groups; ++n) {
      const uint4 x = input(n, block);
      mma(sums[n], first, x.x, x.y);
      mma(Count == Chains::Two ? other[n] : sums[n], second, x.z, x.w);
    }
  }
  if constexpr (Count == Chains::Two) {
#pragma unroll
    for (std::size_t i = 0; i < 4 * Groups; ++i) sums[i / 4][i % 4] += other[i / 4][i % 4];
  }
}

template <WeightType Type, std::size_t Groups>
OUTRIDER_DEVICE void add_with_factor(std::array<Sums, Groups>& sums, const std::array<Sums, Groups>& own,
                                     const SlabBeforeFactor<Type>& slab) {
#pragma unroll
  for (std::size_t i = 0; i < 4 * Groups; ++i) {
    sums[i / 4][i % 4] = fmaf(own[i / 4][i % 4], slab.factor(i % 4 / 2), sums[i / 4][i % 4]);
  }
}

// input(n, block) gives this lane's inputs from group n for that block of 32 columns.
template <WeightType Type, Chains Count, std::size_t Groups>
OUTRIDER_DEVICE void multiply_halves(std::array<Sums, Groups>& sums, const std::byte* chunk, auto&& input) {
  if constexpr (has_chunk_factor(Type)) {
    std::array<Sums, Groups> own{};
    add_chunk<Type, Count, SlabBeforeFactor<Type>>(own, chunk, input);
    add_with_factor(sums, own, SlabBeforeFactor<Type>(chunk, 0, lane_index()));
  } else {
    add_chunk<Type, Count, Slab<Type>>(sums, chunk, input);
  }
}

// Stores a warp's accumulators as [input row][weight row], with `stride` floats from one input row to the next.
OUTRIDER_DEVICE void store_sums(float* to, int stride, const Sums& sums) {
  const int lane = lane_not_hoisted();
#pragma unroll
  for (int i = 0; i < 4; ++i) to[(lane % 4 * 2 + i % 2) * stride + lane / 4 + i / 2 * 8] = sums[i];
}

}  // namespace outrider::ops::cuda
