// The generic types. A span of a panel is unpacked to quants and scales, which all types then multiply in the same way.
#pragma once

#include <cstddef>

#include "formats/generic_blocks.h"
#include "ops/cpu/kernels/codecs.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// A reader for generic_blocks.h.
struct PanelReader : Span {
  using Word = Words;

  [[nodiscard]] OUTRIDER_INLINE Words word(std::ptrdiff_t at) const { return words(at); }
  [[nodiscard]] OUTRIDER_INLINE Halves pairs(std::ptrdiff_t at) const {
    return load<Halves>(start + at * kPanelRows + vector * sizeof(Halves));
  }
  [[nodiscard]] OUTRIDER_INLINE Words pair(std::ptrdiff_t at) const {
    return __builtin_convertvector(pairs(at), Words);
  }
  [[nodiscard]] OUTRIDER_INLINE Words byte(std::ptrdiff_t at) const {
    return widen_bytes(start + at * kPanelRows + vector * sizeof(Bytes));
  }
  OUTRIDER_INLINE static Floats number(Words x) { return to_floats(as<Ints>(x)); }
  OUTRIDER_INLINE static Floats from_bits(Words x) { return as<Floats>(x); }
  OUTRIDER_INLINE static Words grid(Words index) { return gather(kCodeBooks.points, index); }
};

// The reader of the stored block that holds a panel's `block`.
template <class Format>
OUTRIDER_INLINE PanelReader reader_of(const std::byte* panel, unsigned block, int vector) {
  constexpr std::size_t kBytes = std::size_t{block_size(Format::kType).bytes} * kPanelRows;
  return {{panel + block / kBlocksOf<Format> * kBytes, vector}};
}

// What makes every quant positive, and keeps it below 64 if that is possible. NEON takes larger ones signed.
template <class Format>
inline constexpr int kQuantOffset = [] {
  for (int code = 0; code < 1 << Format::kCodeBits; ++code) {
    if (Format::quant(code) < -32 || Format::quant(code) > 31) return kIsNeon ? 0 : 128;
  }
  return Format::kHasMinimum ? 0 : 32;
}();

// One vector's rows of a span.
struct UnpackedSpan {
  Words quants[kSpanBlocks][kBlockGroups];
  Floats scales[kSpanBlocks][2];
  Floats negated_minima[kSpanBlocks][2];
};

template <class Format>
OUTRIDER_INLINE Words offset_quants(Words codes) {
  constexpr int kOffset = kQuantOffset<Format>;
  if constexpr (kIsLinear<Format>) {
    constexpr std::uint32_t kZero = (Format::quant(0) + kOffset) * kEachByte;
    return codes + kZero;
  } else {
    static constexpr std::uint32_t kTable[] = {quant_bytes<Format>(0, kOffset), quant_bytes<Format>(4, kOffset),
                                               quant_bytes<Format>(8, kOffset), quant_bytes<Format>(12, kOffset)};
    return look_up(kTable, codes);
  }
}

// Not a function of its own: for some types GCC 12 overlooks its stores, and drops the call.
template <class Format>
OUTRIDER_INLINE void unpack_span(const std::byte* span, int blocks, UnpackedSpan* vectors) {
  for (int block = 0; block < blocks; ++block) {
    const int index = block & (kBlocksOf<Format> - 1);
    for (int v = 0; v < 2; ++v) {
      const PanelReader reader = reader_of<Format>(span, block, v);
      // Read before anything is stored, so that a word is loaded once.
      Codes<Words> codes[kOctets];
      OUTRIDER_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) codes[octet] = whole_codes<Format>(reader, index, octet);
      OUTRIDER_UNROLL
      for (int part = 0; part < Format::kParts; ++part) {
        vectors[v].scales[block][part] = Format::scale(reader, index, part);
        if constexpr (Format::kHasMinimum)
          vectors[v].negated_minima[block][part] = Format::negated_minimum(reader, index, part);
      }
      OUTRIDER_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        vectors[v].quants[block][2 * octet] = offset_quants<Format>(codes[octet].low);
        vectors[v].quants[block][2 * octet + 1] = offset_quants<Format>(codes[octet].high);
      }
    }
  }
}

// A codec, like those of codecs.h, over an unpacked span.
template <int Parts, bool HasMinimum, int TopQuant = 63>
struct Unpacked {
  static constexpr int kParts = Parts;
  static constexpr bool kHasMinimum = HasMinimum;
  static constexpr int kTopQuant = TopQuant;
  const UnpackedSpan* span;
  int offset_in_32s;

  [[nodiscard]] OUTRIDER_INLINE int offset() const { return 32 * offset_in_32s; }
  [[nodiscard]] OUTRIDER_INLINE int start(const InputBlock& input, int part) const {
    if constexpr (kHasMinimum) return 0;
    const auto of_half = [&](int half) { return as<unsigned>(input.offset_starts[half]); };
    const unsigned starts = kParts == 2 ? of_half(part) : of_half(0) + of_half(1);
    return as<int>(starts * offset_in_32s);
  }
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int block, int part) const { return span->scales[block][part]; }
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int block, int part) const {
    return span->negated_minima[block][part];
  }
  [[nodiscard]] OUTRIDER_INLINE Words quants(int block, int group) const { return span->quants[block][group]; }
  [[nodiscard]] OUTRIDER_INLINE Words pairs(int block, int group, int odd) const {
    return even_or_odd(quants(block, group), odd);
  }
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
