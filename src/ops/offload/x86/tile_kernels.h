// The implementations of tile_product.h, one for each instruction set.
#pragma once

#include "ops/offload/tile_product.h"
#include "ops/tiles/native_chunk.h"

#define OUTRIDER_UNROLL _Pragma("GCC unroll 8")

namespace outrider::ops {

TileProduct avx2_tile_product(WeightType type);
bool has_avx512_tile_products();
TileProduct avx512_tile_product(WeightType type);

}  // namespace outrider::ops
