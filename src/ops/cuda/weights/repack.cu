// Repacks a file's blocks into the chunks of ops/tiles, without changing a quant or a scale. One warp fills one chunk,
// and each lane writes what it will later read. The source is in device memory and needs no alignment.
#include <cstdint>

#include "ops/cuda/operators.h"
#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kWarps = 4;

struct RepackArguments {
  Tiles to;
  int first_tile;
  const std::uint8_t* from;
  int rows;
  int row_size;
};

template <WeightType Type>
__device__ Word quant(const Source& row, int column) {
  const int block = column / 32;
  const int index = column % 32;
  if constexpr (Type == WeightType::Q8_0) {
    return row[34 * block + 2 + index] ^ 0x80U;
  } else if constexpr (Type == WeightType::Q6_K) {
    const Word low = row[block / 4 * 64 + block % 2 * 32 + index] >> (block % 4 / 2 * 4) & 15;
    return low | (row[128 + block / 4 * 32 + index] >> (block % 4 * 2) & 3) << 4;
  } else {
    const Word low = row[(Type == WeightType::Q4_K ? 16 : 48) + block / 2 * 32 + index] >> (block % 2 * 4) & 15;
    return Type == WeightType::Q4_K ? low : low | (row[16 + index] >> block & 1) << 4;
  }
}

template <WeightType Type>
__device__ uint2 lane_quants(const Source& row, int block) {
  std::array<Word, 2> words{};
#pragma unroll
  for (int byte = 0; byte < 8; ++byte) {
    words[byte / 4] |= quant<Type>(row, 32 * block + lane_index() % 4 * 8 + quant_column(byte)) << (byte % 4 * 8);
  }
  return {words[0], words[1]};
}

__device__ uint4 regrouped_header(const Source& row) {
  std::array<Word, 4> slabs{};
#pragma unroll
  for (int block = 0; block < 8; ++block) {
    const Word scale = block < 4 ? row[4 + block] & 63 : (row[8 + block] & 15) | (row[block] >> 6) << 4;
    const Word minimum = block < 4 ? row[8 + block] & 63 : row[8 + block] >> 4 | (row[4 + block] >> 6) << 4;
    slabs[block / 2] |= (scale | minimum << 8) << (block % 2 * 16);
  }
  return {row.word(0) ^ 0x80000000U, slabs[0] | (slabs[3] & 0x03030303U) << 6, slabs[1] | (slabs[3] & 0x0c0c0c0cU) << 4,
          slabs[2] | (slabs[3] & 0x30303030U) << 2};
}

template <WeightType Type>
__device__ void fill_floats(std::byte* chunk, const Source& row, int half) {
  const auto pair = [&](int column) {
    if constexpr (Type != WeightType::F32) return row.word(2 * column);
    return pack_halves(__uint_as_float(row.word(4 * column)), __uint_as_float(row.word(4 * column + 4)));
  };
  const int lane = lane_index();
  for (int block = 0; block < 2; ++block) {
    const int first = 32 * block + lane % 4 * 8;
    at<uint4>(lane_bytes(chunk, 2 * block + half, lane)) = {pair(first), pair(first + 2), pair(first + 4),
                                                            pair(first + 6)};
  }
}

__device__ void fill_bytes(std::byte* chunk, const Source& row, int half) {
  const int lane = lane_index();
  for (int block = 0; block < 4; ++block) {
    at<uint2>(lane_bytes(chunk, block, lane) + half * 8) = lane_quants<WeightType::Q8_0>(row, block);
    if (lane % 4 != 0) continue;
    at<std::uint16_t>(q8_scales(chunk, block / 2, lane / 4) + block % 2 * 4 + half * 2) = row.pair(34 * block);
  }
}

template <WeightType Type>
__device__ void fill_nibbles(std::byte* chunk, const std::array<Source, 2>& rows) {
  const int lane = lane_index();
  for (int slab = 0; slab < 4; ++slab) {
    std::array<Word, 2> high{};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint2 quants = lane_quants<Type>(rows[word % 2], 2 * slab + word / 2);
      at<Word>(lane_bytes(chunk, slab, lane) + word * 4) = (quants.x & 0x0f0f0f0fU) | (quants.y & 0x0f0f0f0fU) << 4;
      const uint2 top{quants.x >> 4 & 0x03030303U, quants.y >> 4 & 0x03030303U};
      if constexpr (Type == WeightType::Q5_K) high[0] |= (top.x | top.y << 1) << (2 * word);
      if constexpr (Type == WeightType::Q6_K) high[word / 2] |= (top.x | top.y << 2) << (word % 2 * 4);
    }
    if constexpr (Type == WeightType::Q5_K) at<Word>(q5_high_bits(chunk, slab, lane)) = high[0];
    if constexpr (Type == WeightType::Q6_K) at<uint2>(q6_high_bits(chunk, slab, lane)) = {high[0], high[1]};
  }
  if (lane % 4 != 0) return;
  if constexpr (Type == WeightType::Q6_K) {
    for (int slab = 0; slab < 4; ++slab) {
      at<uint2>(q6_scales(chunk, slab, lane / 4)) = {rows[0].word(192 + 4 * slab) ^ 0x80808080U,
                                                     rows[1].word(192 + 4 * slab) ^ 0x80808080U};
    }
    at<Word>(q6_factors(chunk, lane / 4)) = rows[0].pair(208) | rows[1].pair(208) << 16;
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      at<uint4>(k_header(chunk, lane / 4 + 8 * half)) = regrouped_header(rows[half]);
    }
  }
}

template <WeightType Type>
__global__ void repack_kernel(RepackArguments a) {
  constexpr int kRowBytes = row_bytes(Type, chunk_columns(Type));  // in the file
  const int tile = block_index();
  const int chunk = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  if (chunk >= a.to.chunks) return;
  const int offset = chunk * kRowBytes;
  const auto source = [&](int half) {
    const int row = tile * kTileRows + lane_index() / 4 + 8 * half;
    return Source{a.from + static_cast<std::size_t>(row) * a.row_size + offset, row < a.rows ? a.row_size - offset : 0};
  };
  std::byte* to = a.to.tile(a.first_tile + tile) + chunk * a.to.chunk_size;
  if constexpr (is_generic(Type)) {
    GpuShare<FormatOf<Type>>::fill(to, {source(0), source(1)}, lane_index());
  } else if constexpr (!is_quantised(Type)) {
    for (int half = 0; half < 2; ++half) fill_floats<Type>(to, source(half), half);
  } else if constexpr (Type == WeightType::Q8_0) {
    for (int half = 0; half < 2; ++half) fill_bytes(to, source(half), half);
  } else {
    fill_nibbles<Type>(to, {source(0), source(1)});
  }
}

}  // namespace

void repack(Context& context, const Matrix& to, int first_tile, const std::byte* from, int rows) {
  const RepackArguments arguments{Tiles(to), first_tile, reinterpret_cast<const std::uint8_t*>(from), rows,
                                  static_cast<int>(row_bytes(to.type, to.columns))};
  const Grid grid{dim3(ceil_div(rows, kTileRows), ceil_div(arguments.to.chunks, kWarps)), kWarps * kWarp};
  context.separate();
  if (to.type == WeightType::F32) return context.launch(repack_kernel<WeightType::F32>, grid, arguments);
  with_type<true>(to.type, [&](auto tag) { context.launch(repack_kernel<decltype(tag)::kType>, grid, arguments); });
}

}  // namespace outrider::ops::cuda
