// How weights and operands lie in GPU memory. The files of this folder hold no CUDA, so that the CPU can multiply the
// same bytes and the host can test them.
//
// A matrix is cut into tiles of 16 rows, a tile into chunks of up to 4 KB, a chunk into slabs of 64 columns and a slab
// into two blocks of 32. Of each block, lane 4g + t of a warp owns columns 8t to 8t + 7 of rows g and g + 8, which is
// its part of an MMA's left operand. A chunk has exactly the bytes of the file's blocks, in the order that
// native_chunk.h or generic_chunk.h gives. Chunks are aligned to 16 bytes, and padded with zeros at a matrix's edges.
#pragma once

#include <algorithm>
#include <cstddef>

#include "formats/weight_type.h"
#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kWarp = 32;
// The warps of a thread block that streams weights. At half occupancy their threads have 64 registers each.
inline constexpr int kStreamWarps = 16;
inline constexpr int kGroupRows = 8;  // the rows of a step in one tensor-core product
inline constexpr int kTileRows = 16;
inline constexpr int kSlab = 64;
inline constexpr int kLargestChunk = 256;

constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// Byte i of a lane's 8 quants is its column quant_column(i). This order lets every reader unpack with plain masks.
constexpr int quant_column(int byte) { return byte / 2 + byte % 2 * 4; }
constexpr int quant_byte(int column) { return column % 4 * 2 + column / 4; }

// A chunk is no wider than it must be, so that experts of 640 columns need no padding.
constexpr int chunk_columns(WeightType type) {
  return type < WeightType::Q8_0 ? kSlab : std::max(2 * kSlab, block_size(type).values);
}

// NVFP4's factor is the same in every row, so a chunk holds it once, padded to 16 bytes.
constexpr int spared_bytes(WeightType type) { return type == WeightType::NVFP4 ? kTileRows * 4 - 16 : 0; }

constexpr int chunk_bytes(WeightType type) {
  return kTileRows * static_cast<int>(row_bytes(type, chunk_columns(type))) - spared_bytes(type);
}

// Tensor cores take FP16, so F32 weights are rounded once, as they load, and not at every use.
constexpr WeightType tile_type(WeightType type) { return type == WeightType::F32 ? WeightType::F16 : type; }

// Of the generic types, decoding's half-occupancy kernels have one for dense matrices and one for routed experts.
inline constexpr WeightType kQuickDenseType = WeightType::MXFP8;
inline constexpr WeightType kQuickExpertType = WeightType::NVFP4;
constexpr bool needs_all_types(WeightType type, WeightType quick) { return is_generic(type) && type != quick; }

// A matrix, or a stack of experts' matrices, as kernels see it.
struct Tiles {
  std::byte* data = nullptr;
  WeightType type = WeightType::F16;
  int rows = 0;
  int tiles = 0;
  int chunks = 0;  // of a tile
  int chunk_size = 0;
  int whole_tiles = 0;  // of the matrix that it was cut from, if ranks share one; they decide the order of its sums

  Tiles() = default;
  explicit Tiles(const Matrix& matrix)
      : data(matrix.data),
        type(tile_type(matrix.type)),
        rows(matrix.rows),
        tiles(ceil_div(matrix.rows, kTileRows)),
        chunks(ceil_div(matrix.columns, chunk_columns(type))),
        chunk_size(chunk_bytes(type)),
        whole_tiles(ceil_div(std::max(matrix.rows, matrix.shard.whole_rows), kTileRows)) {}

  [[nodiscard]] constexpr int tile_bytes() const { return chunks * chunk_size; }
  [[nodiscard]] constexpr std::byte* tile(int index, int matrix = 0) const {
    return data + static_cast<std::size_t>(matrix * tiles + index) * tile_bytes();
  }
};

// The index in a stack of each expert's matrix. It is the expert's own number unless experts are offloaded.
struct SlotTable {
  const int* indices = nullptr;

  [[nodiscard]] constexpr int of(int expert) const { return indices != nullptr ? indices[expert] : expert; }
};

// An operand is rows of FP16, padded with zeros to whole chunks.
constexpr int operand_stride(int width) { return round_up(width, kLargestChunk); }

// In prefill, tensor cores read operands straight from shared memory, so there the 16 pairs of each block are
// transposed to meet the weights' order.
constexpr int prefill_column(int column) { return (column & ~30) | ((column & 6) << 2) | ((column & 24) >> 2); }

}  // namespace outrider::ops
