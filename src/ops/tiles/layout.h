// How weights and operands lie in GPU memory.
//
// A matrix is cut into tiles of 16 rows, a tile into chunks of up to 4 KB, a chunk into slabs of 64 columns and a slab
// into two blocks of 32. Of each block, lane 4g + t of a warp owns columns 8t to 8t + 7 of rows g and g + 8, which is
// what tensor cores want from it. A chunk has exactly the bytes of the file's blocks; codecs.cuh and generic_chunk.h
// give their order.
#pragma once

#include <cstddef>

#include "formats/weight_type.h"
#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kWarp = 32;
// Of a block that streams weights. In a lean schedule they have 64 registers each, and take half a multiprocessor.
inline constexpr int kStreamWarps = 16;
inline constexpr int kGroupRows = 8;  // the rows of a step in one tensor-core product
inline constexpr int kTileRows = 16;
inline constexpr int kSlab = 64;
inline constexpr int kLargestChunk = 256;

constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

constexpr int chunk_columns(WeightType type) {
  if (type < WeightType::Q8_0) return kSlab;
  return type == WeightType::Q8_0 || !is_quantised(type) ? 2 * kSlab : kLargestChunk;
}

constexpr int chunk_bytes(WeightType type) {
  return kTileRows * static_cast<int>(row_bytes(type, chunk_columns(type)));
}

// A matrix as kernels see it.
struct Tiles {
  std::byte* data = nullptr;
  WeightType type = WeightType::F32;
  int rows = 0;
  int tiles = 0;
  int chunks = 0;  // of a tile
  int chunk_size = 0;

  Tiles() = default;
  explicit Tiles(const Matrix& matrix)
      : data(matrix.data),
        type(matrix.type),
        rows(matrix.rows),
        tiles(ceil_div(matrix.rows, kTileRows)),
        chunks(ceil_div(matrix.columns, chunk_columns(matrix.type))),
        chunk_size(chunk_bytes(matrix.type)) {}

  [[nodiscard]] constexpr int tile_bytes() const { return chunks * chunk_size; }
  [[nodiscard]] constexpr std::byte* tile(int index, int matrix = 0) const {
    return data + static_cast<std::size_t>(matrix * tiles + index) * tile_bytes();
  }
};

// Which matrix of a stack holds each expert. Without a table it is the expert's own.
struct SlotTable {
  const int* indices = nullptr;

  [[nodiscard]] constexpr int of(int expert) const { return indices != nullptr ? indices[expert] : expert; }
};

// An operand is rows of FP16, padded with zeros to whole chunks.
constexpr int operand_stride(int width) { return round_up(width, kLargestChunk); }

// In a prompt step tensor cores read operands straight from shared memory, so there the 16 pairs of each block are
// transposed to meet the weights' order.
constexpr int prompt_column(int column) { return (column & ~30) | ((column & 6) << 2) | ((column & 24) >> 2); }

// In a tree step a norm's operand holds norm * x times this, and its reader divides by the root mean square.
inline constexpr float kDeferredNormScale = 1.0F / 16;

}  // namespace outrider::ops
