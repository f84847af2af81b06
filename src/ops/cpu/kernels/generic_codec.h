// The coded types. A span of a panel is unpacked to levels and scales, which all types then multiply in the same way.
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
template <class Code>
OUTRIDER_INLINE PanelReader reader_of(const std::byte* panel, unsigned block, int vector) {
  constexpr std::size_t kBytes = std::size_t{block_size(Code::kType).bytes} * kPanelRows;
  return {{panel + block / kBlocksOf<Code> * kBytes, vector}};
}

// What makes every level positive, and keeps it below 64 if that is possible.
template <class Code>
inline constexpr int kLevelOffset = [] {
  for (int code = 0; code < 1 << Code::kCodeBits; ++code) {
    if (Code::level(code) < -32 || Code::level(code) > 31) return 128;
  }
  return Code::kHasMinimum ? 0 : 32;
}();

// One vector's rows of a span.
struct UnpackedSpan {
  Words levels[kSpanBlocks][kBlockGroups];
  Floats scales[kSpanBlocks][2];
  Floats negated_minima[kSpanBlocks][2];
};

template <class Code>
OUTRIDER_INLINE Words offset_levels(Words codes) {
  constexpr int kOffset = kLevelOffset<Code>;
  if constexpr (kIsLinear<Code>) {
    constexpr std::uint32_t kZero = (Code::level(0) + kOffset) * kEachByte;
    return codes + kZero;
  } else {
    static constexpr std::uint32_t kTable[] = {level_bytes<Code>(0, kOffset), level_bytes<Code>(4, kOffset),
                                               level_bytes<Code>(8, kOffset), level_bytes<Code>(12, kOffset)};
    return look_up(kTable, codes);
  }
}

// Not a function of its own: for some types GCC 12 overlooks its stores, and drops the call.
template <class Code>
OUTRIDER_INLINE void unpack_span(const std::byte* span, int blocks, UnpackedSpan* vectors) {
  for (int block = 0; block < blocks; ++block) {
    const int index = block & (kBlocksOf<Code> - 1);
    for (int v = 0; v < 2; ++v) {
      const PanelReader reader = reader_of<Code>(span, block, v);
      // Read before anything is stored, so that a word is loaded once.
      Codes<Words> codes[kOctets];
      OUTRIDER_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) codes[octet] = whole_codes<Code>(reader, index, octet);
      OUTRIDER_UNROLL
      for (int part = 0; part < Code::kParts; ++part) {
        vectors[v].scales[block][part] = Code::scale(reader, index, part);
        if constexpr (Code::kHasMinimum)
          vectors[v].negated_minima[block][part] = Code::negated_minimum(reader, index, part);
      }
      OUTRIDER_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        vectors[v].levels[block][2 * octet] = offset_levels<Code>(codes[octet].low);
        vectors[v].levels[block][2 * octet + 1] = offset_levels<Code>(codes[octet].high);
      }
    }
  }
}

// A codec, like those of codecs.h, over an unpacked span.
template <int Parts, bool HasMinimum, int TopLevel = 63>
struct Unpacked {
  static constexpr int kParts = Parts;
  static constexpr bool kHasMinimum = HasMinimum;
  static constexpr int kTopLevel = TopLevel;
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
  [[nodiscard]] OUTRIDER_INLINE Words levels(int block, int group) const { return span->levels[block][group]; }
  [[nodiscard]] OUTRIDER_INLINE Words pairs(int block, int group, int odd) const {
    return even_or_odd(levels(block, group), odd);
  }
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
