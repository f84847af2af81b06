// The CPU's product with a matrix in the GPU's tiles, so that one copy of an expert in host memory serves both.
// It has the bits of expert_arithmetic.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "ops/offload/prefetcher.h"
#include "ops/tiles/layout.h"

namespace outrider::ops {

// 64 columns of 8-bit activations, laid out as the GPU's QuantSlab is: quants by [t][block][8].
struct HostQuantSlab {
  std::array<std::int8_t, kSlab> quants;
  struct Block {
    float scale;
    float sum;
  };
  std::array<Block, 2> blocks;
};

// One of a slab's two blocks.
struct RoundedBlock {
  std::array<std::int8_t, kSlab / 2> quants;
  HostQuantSlab::Block factors;
};

// Whether this processor has a product for the matrix's type and width.
bool cpu_multiplies(const Matrix& matrix);

RoundedBlock round_block(const float* values);

inline void place_block(const RoundedBlock& rounded, int block, HostQuantSlab* row) {
  HostQuantSlab& slab = row[block / 2];
  for (int t = 0; t < 4; ++t) std::memcpy(&slab.quants[16 * t + block % 2 * 8], &rounded.quants[8 * t], 8);
  slab.blocks[block % 2] = rounded.factors;
}

// Leaves kTileRows sums in `out`, each made of `partial_sums` parts. `ahead` advances once a slab.
using TileProduct = void (*)(const Tiles& weights, const std::byte* tile, const HostQuantSlab* row, int partial_sums,
                             float* out, Prefetcher& ahead);

// The fastest product that this processor can run.
TileProduct tile_product(WeightType type);

}  // namespace outrider::ops
