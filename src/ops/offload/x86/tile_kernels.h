// What the versions of tile_product.h for each instruction set share.
#pragma once

#include "ops/offload/tile_product.h"

#define OUTRIDER_UNROLL _Pragma("GCC unroll 8")

namespace outrider::ops {

// Where things begin in a chunk; see codecs.cuh.
namespace tile_layout {

inline constexpr int kShareBytes = 16;
inline constexpr int kScales = 2048;  // except in Q6_K
inline constexpr int kFifthBits = 2304;
inline constexpr int kTopBits = 2048;
inline constexpr int kQ6Scales = 3072;
inline constexpr int kQ6Factors = 3328;

}  // namespace tile_layout

TileProduct avx2_tile_product(WeightType type);
bool has_avx512_tile_products();
TileProduct avx512_tile_product(WeightType type);

}  // namespace outrider::ops
