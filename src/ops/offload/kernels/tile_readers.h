// The readers of reader.h for the GPU's chunks, whose terms ops/tiles/layout.h defines. A chunk keeps the words of rows
// g and g + 8 side by side, so lane i holds row Rows::g + i / 2 + i % 2 * 8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "ops/offload/kernels/reader.h"
#include "ops/tiles/native_chunk.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// Of `kRuns` runs of `kStride` words, the vector takes an equal number of words each, which include word kWord.
template <int kStride, int kRuns, int kWord>
OUTRIDER_INLINE Words words_around(const std::byte* from) {
  constexpr int kEach = kLanes / kRuns;
  if constexpr (kEach == kStride) {
    return load<Words>(from);
  } else {
    constexpr int kFirst = kWord / kEach % 2 * kEach;
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) OUTRIDER_INLINE_LAMBDA {
      return __builtin_shufflevector(words_around<kStride, kRuns / 2, kWord>(from),
                                     words_around<kStride, kRuns / 2, kWord>(from + 2L * kRuns * kStride),
                                     (kLane / kEach * 2 * kEach + kFirst + kLane % kEach)...);
    }(std::make_integer_sequence<int, kLanes>());
  }
}

// Where each g has `kStride` words, its two lanes take the words kA and kB, which lie in the same four.
template <int kStride, int kA, int kB>
OUTRIDER_INLINE Words words_of_halves(const std::byte* from) {
  if constexpr (kLanes == 16) {
    // The words of one chunk share these permutations, which are fewer than the loads below.
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) OUTRIDER_INLINE_LAMBDA {
      return __builtin_shufflevector(words_around<kStride, 4, kA>(from),
                                     words_around<kStride, 4, kA>(from + 16L * kStride),
                                     (kLane / 2 * 4 + (kLane % 2 == 0 ? kA : kB) % 4)...);
    }(std::make_integer_sequence<int, kLanes>());
  } else {
    // On x86 this is one instruction only for floats.
    const auto quads = [&](int g) OUTRIDER_INLINE_LAMBDA {
      return as<Floats>(load_quads(from + 4L * (g * kStride + kA / 4 * 4), 8L * kStride));
    };
    return as<Words>(mix<kA % 4, kB % 4, 4 + kA % 4, 4 + kB % 4>(quads(0), quads(1)));
  }
}

template <class ChunkFormat>
class ChunkRows {
 public:
  using Format = ChunkFormat;
  static constexpr int kBlocks = chunk_columns(Format::kType) / kInputBlock;
  static constexpr int kBytes = chunk_bytes(Format::kType);
  static constexpr int kUnrolled = 2;
  static constexpr bool kInQuantOrder = !is_generic(Format::kType);

  OUTRIDER_INLINE explicit ChunkRows(const Rows& rows) : chunk_(rows.start), g_(rows.g) {}

 protected:
  template <int kT, int kA, int kB>
  [[nodiscard]] OUTRIDER_INLINE Words run_words(int run) const {
    return words_of_halves<16, 4 * kT + kA, 4 * kT + kB>(lane_bytes(chunk_, run, 4 * g_));
  }

  template <int kOdd, int kT>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> nibbles(int slab) const {
    return generic::split(run_words<kT, 2 * kOdd, 2 * kOdd + 1>(slab));
  }

  const std::byte* chunk_;
  int g_;
};

// A reader for generic_blocks.h, of one stored block's head.
template <int kSpared>
struct HeadReader : VectorNumbers {
  const std::byte* start;
  int g;

  [[nodiscard]] OUTRIDER_INLINE const std::byte* unit(std::ptrdiff_t at, std::ptrdiff_t size) const {
    return start + at * kTileRows - kSpared + 2 * size * g;
  }
  [[nodiscard]] OUTRIDER_INLINE Words word(int at) const {
    return kSpared > 0 && at == 0 ? Words{} + load<std::uint32_t>(start) : load<Words>(unit(at, 4));
  }
  [[nodiscard]] OUTRIDER_INLINE Words pair(int at) const {
    return __builtin_convertvector(load<Halves>(unit(at, 2)), Words);
  }
  [[nodiscard]] OUTRIDER_INLINE Words byte(int at) const { return widen_bytes(unit(at, 1)); }
  [[nodiscard]] OUTRIDER_INLINE Floats half(int at) const { return widen(load<Halves>(unit(at, 2))); }
};

// The layout of generic_chunk.h.
template <class Format>
class GenericChunkRows : public ChunkRows<Format> {
 public:
  using ChunkRows<Format>::ChunkRows;

  template <int kOdd, int kT>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> codes(int slab) const {
    if constexpr (kHasBody) {
      return Format::completed(this->template nibbles<kOdd, kT>(slab), head(slab, kOdd), kT);
    } else {
      return whole_codes<Format>(head(slab, kOdd), in_stored(slab, kOdd), kT);
    }
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int slab, int part) const {
    return Format::scale(head(slab, kOdd), in_stored(slab, kOdd), part);
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int slab, int part) const {
    return Format::negated_minimum(head(slab, kOdd), in_stored(slab, kOdd), part);
  }

 private:
  static constexpr bool kHasBody = Format::kBody < block_size(Format::kType).bytes;
  static constexpr int kSpared = spared_bytes(Format::kType);

  OUTRIDER_INLINE static int in_stored(int slab, int odd) { return (2 * slab + odd) & (kBlocksOf<Format> - 1); }

  [[nodiscard]] OUTRIDER_INLINE HeadReader<kSpared> head(unsigned slab, unsigned odd) const {
    const unsigned stored = kBlocksOf<Format> == 1 ? 2 * slab + odd : 2 * slab / kBlocksOf<Format>;
    const std::byte* heads = kHasBody ? lane_bytes(this->chunk_, this->kBlocks / 2, 0) : this->chunk_;
    return {{}, heads + stored * std::ptrdiff_t{Format::kBody * kTileRows}, this->g_};
  }
};

// The layouts of native_chunk.h.

class Q8ChunkRows : public ChunkRows<NativeFormat<WeightType::Q8_0>> {
 public:
  using ChunkRows::ChunkRows;

  template <int kOdd, int kT>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> codes(int slab) const {
    return {run_words<kT, 0, 2>(2 * slab + kOdd), run_words<kT, 1, 3>(2 * slab + kOdd)};
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int slab, int /*part*/) const {
    const auto both = load<Words>(q8_scales(chunk_, slab, g_));
    return [&]<int... kG>(std::integer_sequence<int, kG...>) OUTRIDER_INLINE_LAMBDA {
      return widen(as<Halves>(__builtin_shufflevector(both, both, (2 * kG + kOdd)...)));
    }(std::make_integer_sequence<int, kLanes / 2>());
  }
};

// 1 in the lanes of rows g + 8.
OUTRIDER_INLINE Words lower_lanes() { return as<Words>(lane_numbers()) & 1; }

template <WeightType kType>
class Q4OrQ5ChunkRows : public ChunkRows<NativeFormat<kType>> {
 public:
  OUTRIDER_INLINE explicit Q4OrQ5ChunkRows(const Rows& rows) : ChunkRows<NativeFormat<kType>>(rows) {
    const auto row = [&](int index)
                         OUTRIDER_INLINE_LAMBDA { return load_quads(k_header(rows.start, rows.g + index), 32); };
    const auto [words] = transposed(row(0), row(8), row(1), row(9));
    scale_unit_ = low_half(words[0]);
    minimum_unit_ = low_half(words[0] >> 16);
    OUTRIDER_UNROLL
    for (int slab = 0; slab < 3; ++slab) factors_[slab] = moved_bits(words[slab + 1], 6, 0, 0);
    factors_[3] = moved_bits(words[1], 2, 6, 0) | moved_bits(words[2], 2, 6, 2) | moved_bits(words[3], 2, 6, 4);
  }

  template <int kOdd, int kT>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> codes(int slab) const {
    const Codes<Words> low = this->template nibbles<kOdd, kT>(slab);
    if constexpr (kType == WeightType::Q4_K) return low;
    const std::byte* from = q5_high_bits(this->chunk_, slab, 4 * this->g_);
    const Words high = words_of_halves<4, kT, kT>(from) >> 2 * lower_lanes();
    return {low.low | moved_bits(high, 1, 4 * kOdd, 4), low.high | moved_bits(high, 1, 4 * kOdd + 1, 4)};
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int slab, int /*part*/) const {
    return scale_unit_ * byte_value(factors_[slab], 2 * kOdd);
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int slab, int /*part*/) const {
    return minimum_unit_ * byte_value(factors_[slab], 2 * kOdd + 1);
  }

 private:
  Floats scale_unit_;
  Floats minimum_unit_;
  Words factors_[4];  // by slab
};

class Q6ChunkRows : public ChunkRows<NativeFormat<WeightType::Q6_K>> {
 public:
  OUTRIDER_INLINE explicit Q6ChunkRows(const Rows& rows)
      : ChunkRows(rows), scale_unit_(widen(load<Halves>(q6_factors(rows.start, rows.g)))) {}

  template <int kOdd, int kT>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> codes(int slab) const {
    constexpr int kWord = 2 * kT + kOdd;
    const Codes<Words> low = nibbles<kOdd, kT>(slab);
    const std::byte* from = q6_high_bits(chunk_, slab, 4 * g_);
    const Words high = words_of_halves<8, kWord, kWord>(from) >> 4 * lower_lanes();
    return {low.low | moved_bits(high, 2, 0, 4), low.high | moved_bits(high, 2, 2, 4)};
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int slab, int part) const {
    return scale_unit_ * (byte_value(load<Words>(q6_scales(chunk_, slab, g_)), 2 * kOdd + part) - 128.0F);
  }

 private:
  Floats scale_unit_;
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
