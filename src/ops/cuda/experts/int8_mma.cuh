// The 8-bit arithmetic of expert_arithmetic.h on tensor cores. It quantises a row of inputs in blocks of 32, as Q8_1
// does, and one warp multiplies a weight tile with 8 such rows by m16n8k32 MMAs.
#pragma once

#include "ops/cuda/weights/codecs.cuh"
#include "ops/expert_arithmetic.h"

namespace outrider::ops::cuda {

// 64 columns of a quantised row, laid out so that lane 4g + t reads its share of both blocks as one uint4.
struct alignas(16) QuantSlab {
  std::array<std::int8_t, kSlab> quants;  // [t][block][8]
  std::array<float2, 2> blocks;           // each block's scale, and the sum of its quants
};

constexpr int quant_stride(int width) { return operand_stride(width) / kSlab; }

// A whole warp calls this, with one column of a block in each lane.
OUTRIDER_DEVICE void store_quants(QuantSlab* row, int column, float value) {
  const float largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(value))));
  const int quant = quantise_input(value, largest);
  const int sum = __reduce_add_sync(kAllLanes, quant);
  const int lane = column & (kWarp - 1);
  const int block = column / kInputBlock % 2;
  QuantSlab& slab = row[column / kSlab];
  slab.quants[lane / 8 * 16 + block * 8 + quant_byte(lane % 8)] = static_cast<std::int8_t>(quant);
  if (lane == 0) slab.blocks[block] = {input_scale(largest), static_cast<float>(sum)};
}

// Says which terms of expert_arithmetic.h a type has.
template <WeightType Type>
struct Terms {
  static constexpr bool kHasHalves = Type == WeightType::Q6_K;
  static constexpr bool kHasMinimum = Type == WeightType::Q4_K || Type == WeightType::Q5_K;
};

template <WeightType Type>
  requires(is_generic(Type))
struct Terms<Type> {
  static constexpr bool kHasHalves = FormatOf<Type>::kParts == 2;
  static constexpr bool kHasMinimum = FormatOf<Type>::kHasMinimum;
};

// `inputs` holds 8 quants of row lane / 4; `first` and `second` describe rows 2t and 2t + 1.
template <bool OddRows, WeightType Type>
OUTRIDER_DEVICE void add_block(Sums& sums, const Slab<Type>& slab, int block, uint2 inputs, float2 first,
                               float2 second) {
  const uint2 upper = slab.quants(block, 0);
  const uint2 lower = slab.quants(block, 1);
  const Fragment weights{upper.x, lower.x, upper.y, lower.y};
  std::array<int, 4> dots = mma_int8(weights, inputs.x, inputs.y);
  std::array<int, 4> late_dots{};
  [[maybe_unused]] std::array<int, 4> late_sums{};
  if constexpr (Terms<Type>::kHasHalves) {
    const bool late = lane_index() % 4 >= 2;
    const uint2 late_inputs{late ? inputs.x : 0, late ? inputs.y : 0};
    late_dots = mma_int8(weights, late_inputs.x, late_inputs.y);
    if constexpr (Terms<Type>::kHasMinimum) {
      late_sums = mma_int8({kEachByte, kEachByte, kEachByte, kEachByte}, late_inputs.x, late_inputs.y);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; i += OddRows ? 1 : 2) {
    const float2 scales = slab.scales(block, i / 2);
    const float2 input = i % 2 == 0 ? first : second;
    float term = scales.x * static_cast<float>(dots[i] - late_dots[i]);
    if constexpr (Terms<Type>::kHasHalves) {
      term = fmaf(scales.y, static_cast<float>(late_dots[i]), term);
      if constexpr (Terms<Type>::kHasMinimum) {
        const auto late_sum = static_cast<float>(late_sums[i]);
        term = fmaf(slab.negated_minimum(block, i / 2, 0), input.y - late_sum, term);
        term = fmaf(slab.negated_minimum(block, i / 2, 1), late_sum, term);
      }
    } else if constexpr (Terms<Type>::kHasMinimum) {
      term = fmaf(scales.y, input.y, term);
    }
    sums[i] = fmaf(term, input.x, sums[i]);
  }
}

// A lane holds this much of one group's inputs for one chunk.
template <WeightType Type>
struct QuantInputs {
  static constexpr int kSlabs = chunk_columns(Type) / kSlab;
  std::array<uint4, kSlabs> quants;
  float4 blocks;  // lane 4g + t holds the scales and sums of slab t of row g, and shuffles them to the others
};

// `row` is row lane / 4 of the group; lanes without a row point at any other.
template <WeightType Type>
OUTRIDER_DEVICE QuantInputs<Type> load_quants(const QuantSlab* row, int chunk) {
  constexpr int kSlabs = QuantInputs<Type>::kSlabs;
  const QuantSlab* slabs = row + static_cast<unsigned>(chunk * kSlabs);
  QuantInputs<Type> inputs;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) inputs.quants[slab] = at<uint4>(&slabs[slab].quants[lane_index() % 4 * 16]);
  inputs.blocks = at<float4>(&slabs[lane_index() % kSlabs].blocks);
  return inputs;
}

// `chunks` holds one chunk of each tile. Without `OddRows`, their sums are left alone, which halves the FP32 work.
template <bool OddRows, WeightType Type, std::size_t Height>
OUTRIDER_DEVICE void multiply_quantised(std::array<Sums, Height>& sums, const std::byte* chunks,
                                        const QuantInputs<Type>& inputs) {
  constexpr bool kHasMinimum = Terms<Type>::kHasMinimum;
  const int lane = lane_index();
#pragma unroll
  for (int block = 0; block < chunk_columns(Type) / kInputBlock; ++block) {
    const bool even = block % 2 == 0;
    const auto fetch = [&](int neighbour) {
      const int owner = (lane % 4 * 2 + neighbour) * 4 + block / 2;
      return float2{__shfl_sync(kAllLanes, even ? inputs.blocks.x : inputs.blocks.z, owner),
                    kHasMinimum ? __shfl_sync(kAllLanes, even ? inputs.blocks.y : inputs.blocks.w, owner) : 0.0F};
    };
    const float2 first = fetch(0);
    const float2 second = OddRows ? fetch(1) : first;
    const uint4 both = inputs.quants[block / 2];
#pragma unroll
    for (std::size_t i = 0; i < Height; ++i) {
      add_block<OddRows>(sums[i], Slab<Type>(chunks + i * chunk_bytes(Type), block / 2, lane), block % 2,
                         even ? uint2{both.x, both.y} : uint2{both.z, both.w}, first, second);
    }
  }
}

}  // namespace outrider::ops::cuda
