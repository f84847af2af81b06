// The types in which weights are held, in memory as in GGUF files, and the size of their blocks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace outrider {

// clang-format off
enum class WeightType : std::uint8_t {
  F32, F16, BF16, Q8_0, Q4_K, Q5_K, Q6_K,
  // Generic
  Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, IQ4_NL, IQ4_XS, MXFP4, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS,
  IQ1_S, IQ1_M, TQ1_0, TQ2_0, Q1_0, Q2_0,
  // Generic, with external scales
  NVFP4, INT4_G32, INT4_G128, FP8, MXFP8,
};
// clang-format on

inline constexpr auto kWeightTypes = [] {
  std::array<WeightType, static_cast<std::size_t>(WeightType::MXFP8) + 1> types{};
  for (std::size_t i = 0; i < types.size(); ++i) types[i] = static_cast<WeightType>(i);
  return types;
}();

// A generic type is described once, in generic_blocks.h, for all devices. Each of the others has its own kernels.
constexpr bool is_generic(WeightType type) { return type >= WeightType::Q4_0; }
// Files keep such a type's scales in other tensors; scaled_tensor.h puts them into blocks.
constexpr bool has_external_scales(WeightType type) { return type >= WeightType::NVFP4; }
// Whether the weights are scaled integers, rather than floats.
constexpr bool is_quantised(WeightType type) { return type >= WeightType::Q8_0 && type < WeightType::FP8; }

// A row of weights is a whole number of blocks. With external scales, the last block may be padded with zeros.
struct BlockSize {
  int values;
  int bytes;
};

constexpr BlockSize block_size(WeightType type) {
  using enum WeightType;
  // clang-format off
  switch (type) {
    case F32:               return {1, 4};
    case F16: case BF16:    return {1, 2};
    case Q8_0:              return {32, 34};
    case Q4_K:              return {256, 144};
    case Q5_K:              return {256, 176};
    case Q6_K:              return {256, 210};
    case Q4_0: case IQ4_NL: return {32, 18};
    case Q4_1:              return {32, 20};
    case Q5_0:              return {32, 22};
    case Q5_1:              return {32, 24};
    case Q2_K:              return {256, 84};
    case Q3_K: case IQ3_S:  return {256, 110};
    case IQ4_XS:            return {256, 136};
    case MXFP4:             return {32, 17};
    case IQ3_XXS:           return {256, 98};
    case IQ2_S:             return {256, 82};
    case IQ2_XS:            return {256, 74};
    case IQ2_XXS:           return {256, 66};
    case IQ1_S:             return {256, 50};
    case IQ1_M:             return {256, 56};
    case TQ1_0:             return {256, 54};
    case TQ2_0:             return {256, 66};
    case Q1_0:              return {128, 18};
    case Q2_0:              return {64, 18};
    case NVFP4:             return {128, 76};
    case INT4_G32:          return {32, 19};
    case INT4_G128:         return {128, 67};
    case FP8:               return {128, 132};
    case MXFP8:             return {32, 33};
  }
  // clang-format on
  return {};
}

// A row's length must be a multiple of this.
constexpr int column_unit(WeightType type) { return has_external_scales(type) ? 32 : block_size(type).values; }

constexpr std::size_t row_bytes(WeightType type, std::size_t columns) {
  return (columns + block_size(type).values - 1) / block_size(type).values * block_size(type).bytes;
}

// A row-major matrix as a file stores it. The bytes need no alignment.
struct MatrixData {
  WeightType type = WeightType::F32;
  int rows = 0;
  int columns = 0;
  std::span<const std::byte> bytes;
};

}  // namespace outrider
