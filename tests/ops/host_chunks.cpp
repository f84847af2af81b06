// The four native types are filled a column at a time, from the words of ops/tiles/native_chunk.h.
#include "ops/host_chunks.h"

#include <array>

#include "ops/tiles/native_chunk.h"

namespace outrider::ops {
namespace {

using enum WeightType;

void put(std::byte* to, Word bits, int bytes = 1) {
  for (int i = 0; i < bytes; ++i) to[i] |= static_cast<std::byte>(bits >> (8 * i));
}

void fill_quant(WeightType type, std::byte* chunk, const Source& from, int row, int column) {
  const int block = column / 32;
  const int index = column % 32;
  const int half = row / 8;
  const int lane = row % 8 * 4 + index / 8;
  const int byte = quant_byte(index % 8);
  if (type == Q8_0) return put(lane_bytes(chunk, block, lane) + 8 * half + byte, from[34 * block + 2 + index] ^ 128);
  const int word = block % 2 * 2 + half;
  const Word nibble = type == Q6_K ? from[block / 4 * 64 + block % 2 * 32 + index] >> (block % 4 / 2 * 4)
                                   : from[(type == Q4_K ? 16 : 48) + block / 2 * 32 + index] >> (block % 2 * 4);
  put(lane_bytes(chunk, block / 2, lane) + 4 * word + byte % 4, (nibble & 15) << (byte / 4 * 4));
  if (type == Q5_K) {
    put(q5_high_bits(chunk, block / 2, lane) + byte % 4, (from[16 + index] >> block & 1) << (2 * word + byte / 4));
  } else if (type == Q6_K) {
    const Word top = from[128 + block / 4 * 32 + index] >> (block % 4 * 2) & 3;
    put(q6_high_bits(chunk, block / 2, lane) + block % 2 * 4 + byte % 4, top << (4 * half + byte / 4 * 2));
  }
}

void fill_scales(WeightType type, std::byte* chunk, const Source& from, int row) {
  if (type == Q8_0) {
    for (int block = 0; block < 4; ++block)
      put(q8_scales(chunk, block / 2, row % 8) + block % 2 * 4 + row / 8 * 2, from.pair(34 * block), 2);
  } else if (type == Q6_K) {
    for (int slab = 0; slab < 4; ++slab)
      put(q6_scales(chunk, slab, row % 8) + row / 8 * 4, from.word(192 + 4 * slab) ^ 128 * kEachByte, 4);
    put(q6_factors(chunk, row % 8) + row / 8 * 2, from.pair(208), 2);
  } else {
    std::byte* header = k_header(chunk, row);
    put(header, from.word(0) ^ 0x80000000, 4);
    for (int i = 0; i < 16; ++i) {
      const int block = i / 2;
      const int minimum = i % 2 * 4;
      const Word six = block < 4 ? from[4 + minimum + block] & 63
                                 : (from[8 + block] >> minimum & 15) | from[minimum + block] >> 6 << 4;
      if (i < 12) put(header + 4 + i, six);
      for (int word = 0; i >= 12 && word < 3; ++word) put(header + 4 + 4 * word + i % 4, six >> (2 * word) << 6);
    }
  }
}

}  // namespace

std::vector<std::byte> in_tiles(const Weights& weights) {
  const WeightType type = weights.type;
  const Tiles tiles(Matrix{.type = type, .rows = weights.rows, .columns = weights.columns});
  const int row_size = static_cast<int>(row_bytes(type, weights.columns));
  std::vector<std::byte> bytes(static_cast<std::size_t>(tiles.tiles) * tiles.tile_bytes());
  for (int i = 0; i < tiles.tiles * tiles.chunks; ++i) {
    std::byte* chunk = &bytes[i * tiles.chunk_size];
    const auto source = [&](int row) {
      const auto* start = &weights.bytes[(i / tiles.chunks * kTileRows + row) * row_size];
      return Source{reinterpret_cast<const std::uint8_t*>(start), row_size}.from(
          static_cast<int>(row_bytes(type, i % tiles.chunks * chunk_columns(type))));
    };
    with_format(type, [&]<class Format>(Format) {
      for (int lane = 0; lane < kWarp; ++lane)
        GenericShare<Format, Host>::fill(chunk, {source(lane / 4), source(lane / 4 + 8)}, lane);
    });
    for (int row = 0; row < kTileRows && !is_generic(type); ++row) {
      for (int column = 0; column < chunk_columns(type); ++column) fill_quant(type, chunk, source(row), row, column);
      fill_scales(type, chunk, source(row), row);
    }
  }
  return bytes;
}

}  // namespace outrider::ops
