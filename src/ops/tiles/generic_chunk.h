// How a chunk of a generic type lies in GPU memory, and what a lane reads from it; layout.h defines the terms.
//
// If the type's stored blocks end in plain codes (its body), those come first, dealt out to the lanes:
//   4 bits  [slab][lane][block][half] a word of nibbles in the order of quant_column()
//   8 bits  [slab][block][lane][half] 8 codes in the same order, with their bits where spread_e4m3() puts them
// The rest of each stored block (its head) follows as the file has it, with the tile's rows interleaved:
// [unit][g][half]. So a lane loads 16 aligned bytes of the body, and one aligned pair of units for its two rows.
// NVFP4's first unit, its factor, is there only once (spared_bytes()).
//
// `Machine` has the four operations that the GPU and the host's tests do differently:
//   pick_bytes(low, high, selector)  PTX's prmt: each of four nibbles, all below 8, picks a byte of the two words
//   from_half(w), from_bits(w)       a word's bits as an FP16 number, and as a float
//   grid(w)                          the entry of kCodeBooks
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "formats/generic_blocks.h"
#include "ops/tiles/layout.h"

namespace outrider::ops {

using Word = std::uint32_t;
using Pairs = std::array<Word, 4>;
using EightBytes = std::array<Word, 2>;

// The part of a file's row that falls in one chunk. Past the matrix's edge it reads as zeros.
struct Source {
  using Word = std::uint32_t;
  const std::uint8_t* bytes;
  int size;

  OUTRIDER_UNPACK Word operator[](int index) const { return index < size ? bytes[index] : 0; }
  [[nodiscard]] OUTRIDER_UNPACK Word pair(int index) const { return (*this)[index] | (*this)[index + 1] << 8; }
  [[nodiscard]] OUTRIDER_UNPACK Word word(int index) const { return pair(index) | pair(index + 2) << 16; }
  [[nodiscard]] OUTRIDER_UNPACK Source from(int index) const { return {bytes + index, size - index}; }
};

// One unit of rows g and g + 8.
template <class Unit>
struct alignas(2 * sizeof(Unit)) UnitPair {
  Unit halves[2];
};

// Reads the head of row g, or of row g + 8 if `lower`, for generic_blocks.h.
template <class Machine, int Spared = 0>
struct ChunkReader : Machine {
  using Word = std::uint32_t;
  const std::byte* start;
  int g;
  int lower;

  template <class Unit>
  [[nodiscard]] OUTRIDER_UNPACK Word read(int at) const {
    if (Spared > 0 && at == 0) return *reinterpret_cast<const Unit*>(start);
    const UnitPair<Unit> both = reinterpret_cast<const UnitPair<Unit>*>(start + (at * kTileRows - Spared))[g];
    return lower != 0 ? both.halves[1] : both.halves[0];
  }
  [[nodiscard]] OUTRIDER_UNPACK Word word(int at) const { return read<std::uint32_t>(at); }
  [[nodiscard]] OUTRIDER_UNPACK Word pair(int at) const { return read<std::uint16_t>(at); }
  [[nodiscard]] OUTRIDER_UNPACK Word byte(int at) const { return read<std::uint8_t>(at); }
  OUTRIDER_UNPACK static float number(Word word) { return static_cast<float>(static_cast<int>(word)); }
  [[nodiscard]] OUTRIDER_UNPACK float half(int at) const { return Machine::from_half(pair(at)); }
};

// Whether all of a row's weights in a chunk share an FP32 factor.
constexpr bool has_chunk_factor(WeightType type) { return type == WeightType::NVFP4 || type == WeightType::FP8; }

// A lane's share of a slab. `half` is 0 for row g and 1 for row g + 8.
template <class Format, class Machine>
class GenericShare {
 public:
  static constexpr bool kIsE4m3 = Format::kCodeBits == 8;
  static constexpr bool kIsE2m1 = std::is_base_of_v<generic::DoubledE2m1, Format>;
  static constexpr bool kIsInt4 = std::is_same_v<generic::Int4<Format::kType>, Format>;

  // Adding this makes every quant an unsigned byte.
  static constexpr int unsigned_offset() { return kIsLinear<Format> ? -Format::quant(0) : 128; }

  OUTRIDER_UNPACK GenericShare(const std::byte* chunk, int slab, int lane) : chunk_(chunk), slab_(slab), lane_(lane) {
    for (int i = 0; i < kLoads; ++i) body_[i] = reinterpret_cast<const Quad*>(chunk)[quad_index(slab, i, lane)];
  }

  // Repacks a chunk from the file. Every lane of a warp calls this, with its own two rows.
  OUTRIDER_UNPACK static void fill(std::byte* chunk, const std::array<Source, 2>& rows, int lane) {
    for (int block = 0; block < chunk_columns(Format::kType) / kGenericBlock; ++block) {
      const int stored = block / kBlocksOf<Format>;
      for (int half = 0; half < 2; ++half) {
        const Source row = rows[half].from(stored * kStoredBytes);
        if constexpr (kLoads > 0) {
          const Codes<Word> codes = Format::codes(row, block % kBlocksOf<Format>, lane % 4);
          Word* quad = reinterpret_cast<Quad*>(chunk)[quad_index(block / 2, block % kLoads, lane)].words;
          if constexpr (kIsE4m3) {
            quad[2 * half] = spread_e4m3(in_quant_order(codes)[0]);
            quad[2 * half + 1] = spread_e4m3(in_quant_order(codes)[1]);
          } else {
            quad[block % 2 * 2 + half] = codes.low | codes.high << 4;
          }
        }
        if (block % kBlocksOf<Format> != 0 || lane % 4 != 0) continue;
        fill_head(chunk + head_offset(stored), row, lane / 4 * 2 + half);
      }
    }
  }

  // The lane's 8 quants, each plus `Offset` and modulo 256, in the order of quant_column().
  template <int Offset>
  [[nodiscard]] OUTRIDER_UNPACK EightBytes quants(int block, int half) const {
    if constexpr (kIsLinear<Format>) {
      const auto shifted = [](Word codes) {
        constexpr int kZero = Format::quant(0) + Offset;
        // The sum must not carry into the next byte.
        constexpr Word kAdded = (kZero & 127) * kEachByte;
        return (codes + kAdded) ^ (kZero < 0 ? 128 * kEachByte : 0);
      };
      const EightBytes bytes = in_quant_order(Format::completed(codes(block, half), reader(block, half), lane_ & 3));
      return {shifted(bytes[0]), shifted(bytes[1])};
    } else {
      constexpr Word kFirst = quant_bytes<Format>(0, Offset);
      constexpr Word kSecond = quant_bytes<Format>(4, Offset);
      constexpr Word kThird = quant_bytes<Format>(8, Offset);
      constexpr Word kFourth = quant_bytes<Format>(12, Offset);
      const Word all = nibbles(block, half);
      const Word within = all & 0x77777777;
      const Word table = (all >> 1 & 0x44444444) | 0x32103210;
      const auto four = [&](int shift) {
        return pick_bytes(pick_bytes(kFirst, kSecond, within >> shift), pick_bytes(kThird, kFourth, within >> shift),
                          table >> shift);
      };
      return {four(0), four(16)};
    }
  }

  [[nodiscard]] OUTRIDER_UNPACK Word nibbles(int block, int half) const {
    if constexpr (kLoads > 0) {
      return body_[0].words[2 * block + half];
    } else {
      const Codes<Word> both = codes(block, half);
      return both.low | both.high << 4;
    }
  }

  // FP4 and E4M3 codes with their bits moved to FP16's places, where they are worth 2^-15 of a quant and 2^-8 of a
  // number.
  [[nodiscard]] OUTRIDER_UNPACK Pairs shrunk_floats(int block, int half) const {
    if constexpr (kIsE4m3) {
      const auto even_codes = [](Word word) { return (word << 1 & 0x80008000) | (word << 7 & 0x3f803f80); };
      const Word first = body_[block].words[2 * half];
      const Word second = body_[block].words[2 * half + 1];
      return {even_codes(first), even_codes(second), first & 0xbf80bf80, second & 0xbf80bf80};
    } else {
      const Word all = nibbles(block, half);
      const Word low = (all << 1 & 0x0e0e0e0e) | (all << 4 & 0x80808080);
      const Word high = (all >> 3 & 0x0e0e0e0e) | (all & 0x80808080);
      return {pick_bytes(low, 0, 0x1404), pick_bytes(low, 0, 0x3424), pick_bytes(high, 0, 0x1404),
              pick_bytes(high, 0, 0x3424)};
    }
  }

  // A row's factor in this chunk, if has_chunk_factor().
  [[nodiscard]] OUTRIDER_UNPACK float factor(int half) const { return Machine::from_bits(reader(0, half).word(0)); }

  // NVFP4's four E4M3 scales of a row in this slab.
  [[nodiscard]] OUTRIDER_UNPACK Word scale_bytes(int half) const {
    return reader(0, half).word(Format::kScales + 4 * slab_);
  }

  // MXFP8's scale, as the exponent of a float.
  [[nodiscard]] OUTRIDER_UNPACK Word exponent(int block, int half) const { return reader(block, half).byte(0); }

  // NVFP4's scales for this lane's columns of both rows, shrunk in the same way.
  [[nodiscard]] OUTRIDER_UNPACK Word shrunk_scales(int block) const {
    const Word selector = 0x0400 + 0x0101 * (2 * block + own_part());
    return (pick_bytes(scale_bytes(0), scale_bytes(1), selector) & 0x007f007f) << 7;
  }

  // For INT4: the nibbles with columns 0 and 1 at bits 0 and 16, then 4 and 5, 2 and 3, 6 and 7, each four bits higher.
  [[nodiscard]] OUTRIDER_UNPACK Word paired_nibbles(int block, int half) const {
    return pick_bytes(nibbles(block, half), 0, 0x3120);
  }

  [[nodiscard]] OUTRIDER_UNPACK Word zero_point(int block, int half) const {
    return Format::zero_point(reader(block, half));
  }

  // Which of a block's scales covers this lane's columns.
  [[nodiscard]] OUTRIDER_UNPACK int own_part() const { return Format::kParts == 2 ? lane_ >> 1 & 1 : 0; }

  [[nodiscard]] OUTRIDER_UNPACK float scale(int block, int half, int part) const {
    return Format::scale(reader(block, half), stored_index(block), part);
  }

  [[nodiscard]] OUTRIDER_UNPACK float negated_minimum(int block, int half, int part) const {
    return Format::negated_minimum(reader(block, half), stored_index(block), part);
  }

 private:
  struct alignas(16) Quad {
    Word words[4];
  };

  static constexpr int kStoredBytes = block_size(Format::kType).bytes;
  static constexpr int kSpared = spared_bytes(Format::kType);
  static constexpr int kLoads = Format::kBody == kStoredBytes ? 0 : kIsE4m3 ? 2 : 1;

  OUTRIDER_UNPACK static Word pick_bytes(Word low, Word high, Word which) {
    return Machine::pick_bytes(low, high, which);
  }

  OUTRIDER_UNPACK static EightBytes in_quant_order(Codes<Word> codes) {
    return {pick_bytes(codes.low, codes.high, 0x5140), pick_bytes(codes.low, codes.high, 0x7362)};
  }

  // The odd bytes' bits go where FP16 wants them, and the even bytes' into the gaps. That saves shifts at every use.
  OUTRIDER_UNPACK static Word spread_e4m3(Word bytes) {
    return (bytes & 0x807f807f) | (bytes >> 1 & 0x3f803f80) | (bytes << 7 & 0x40004000);
  }

  OUTRIDER_UNPACK static int quad_index(int slab, int load, int lane) { return (slab * kLoads + load) * kWarp + lane; }

  OUTRIDER_UNPACK static int head_offset(unsigned stored) {
    constexpr int kBodyBytes = chunk_columns(Format::kType) / kSlab * kLoads * kWarp * sizeof(Quad);
    return kBodyBytes + stored * (Format::kBody * kTileRows);
  }

  OUTRIDER_UNPACK static void fill_head(std::byte* head, const Source& row, int place) {
    constexpr Units kUnits = Format::kUnits;
    for (int at = 0; at < Format::kBody;) {
      const int size = kUnits.size_at(at);
      const bool once = kSpared > 0 && at == 0;
      std::byte* to = once ? head : head + (at * kTileRows - kSpared + place * size);
      for (int i = 0; i < size && (!once || place == 0); ++i) to[i] = static_cast<std::byte>(row[at + i]);
      at += size;
    }
  }

  [[nodiscard]] OUTRIDER_UNPACK int stored_index(int block) const {
    return (2 * slab_ + block) & (kBlocksOf<Format> - 1);
  }

  [[nodiscard]] OUTRIDER_UNPACK ChunkReader<Machine, kSpared> reader(int block, int half) const {
    return {{}, chunk_ + head_offset(static_cast<unsigned>(2 * slab_ + block) / kBlocksOf<Format>), lane_ >> 2, half};
  }

  [[nodiscard]] OUTRIDER_UNPACK Codes<Word> codes(int block, int half) const {
    if constexpr (kLoads > 0) {
      return generic::split(nibbles(block, half));
    } else {
      return Format::codes(reader(block, half), stored_index(block), lane_ & 3);
    }
  }

  const std::byte* chunk_;
  int slab_;
  int lane_;
  std::array<Quad, kLoads> body_;
};

}  // namespace outrider::ops
