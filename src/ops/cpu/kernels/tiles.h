// Register blocking and prefetching for the CPU's GEMMs. A tile is the rows whose sums are in registers together. Each
// lane sums one output over K in order, so a row's bits depend on neither its tile nor its thread.
#pragma once

#include <cstddef>

#include "ops/cpu/kernels/simd.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// A tile has as many rows as the registers hold.
inline constexpr int kFloatTileRows = kLanes == 16 || kIsNeon ? 8 : kLanes == 8 ? 6 : 4;
inline constexpr int kQuantisedTileRows = kLanes == 16 ? 8 : kLanes == 8 ? 5 : kIsNeon ? 4 : 2;

template <int kRows, class Tile>
OUTRIDER_INLINE void run_tile(int first, int rows, const Tile& tile) {
  if (rows == kRows) {
    tile.template operator()<kRows>(first);
  } else if constexpr (kRows > 1) {
    run_tile<kRows - 1>(first, rows, tile);
  }
}

// Calls tile<rows>(first row) for tiles of nearly equal size.
template <int kTileRows, class Tile>
OUTRIDER_INLINE void for_each_tile(int rows, const Tile& tile) {
  for (int first = 0, tiles = (rows + kTileRows - 1) / kTileRows; tiles > 0; --tiles) {
    const int count = (rows - first + tiles - 1) / tiles;
    run_tile<kTileRows>(first, count, tile);
    first += count;
  }
}

template <int kBytes>
OUTRIDER_INLINE void prefetch(const void* from) {
  OUTRIDER_UNROLL
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(static_cast<const std::byte*>(from) + line, 0, 2);
}

// The processor's own prefetcher stops at each 4 KiB page and keeps too few lines in flight.
template <int kBytes>
OUTRIDER_INLINE void prefetch_ahead(const std::byte* weights) {
  constexpr int kDistance = 64 * kVectorBytes;
  prefetch<kBytes>(weights + kDistance);
}

OUTRIDER_INLINE std::size_t source_row(const PanelProduct& product, int row) {
  return product.sources != nullptr ? product.sources[row] : row;
}

OUTRIDER_INLINE void write_outputs(const PanelProduct& product, int row, int first, Floats sums) {
  float* out = product.out + row * product.out_stride;
  if (first + kLanes <= product.outputs) {
    store(out + first, product.accumulate ? load(out + first) + sums : sums);
    return;
  }
  for (int i = first; i < product.outputs; ++i)
    out[i] = product.accumulate ? out[i] + sums[i - first] : sums[i - first];
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
