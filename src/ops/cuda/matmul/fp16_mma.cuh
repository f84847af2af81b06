// One warp's product of weight tiles with FP16 rows, in a tree step.
#pragma once

#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {

// This lane's part of one chunk's columns of a group of rows.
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

// With two chains a product need not wait for the one before, but the wide schedule could not give the same bits.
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
      multiply(sums[n], first, x.x, x.y);
      multiply(Count == Chains::Two ? other[n] : sums[n], second, x.z, x.w);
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

// input(n, block) gives this lane's part of group n.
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

// Stores a warp's result as [row of the group][row of the tile], with `stride` floats between the former.
OUTRIDER_DEVICE void store_sums(float* to, int stride, const Sums& sums) {
  const int lane = lane_not_hoisted();
#pragma unroll
  for (int i = 0; i < 4; ++i) to[(lane % 4 * 2 + i % 2) * stride + lane / 4 + i / 2 * 8] = sums[i];
}

}  // namespace outrider::ops::cuda
