// What the readers of an expert's weights share. As in the CPU's own panels, each lane of a vector holds one row, so a
// lane's FP32 sums are in the order of expert_arithmetic.h. A quad is 16 bytes of a vector, which are four lanes.
//
// A reader is made for kBlocks blocks of kLanes rows, from a Rows. The next such piece begins kBytes later. It has
//   Format                        the constants and quant(code) of generic_blocks.h
//   codes<odd, octet>(slab)       of block 2 * slab + odd
//   scale<odd>(slab, part), and negated_minimum() likewise if the Format has one
//   kUnrolled                     how many blocks the loop over them should take at once
//   kInQuantOrder                 whether each 8 codes are in the order of quant_column()
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "formats/generic_blocks.h"
#include "ops/cpu/kernels/simd.h"
#include "ops/offload/kernels/register_tables.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// In a file, the first of the rows and their distance. In tiles, a chunk and the g of the first two lanes.
struct Rows {
  const std::byte* start;
  std::ptrdiff_t stride;
  int g;
};

struct FourWords {
  Words words[4];
};

// Calls use<0>() to use<kCount - 1>().
template <int kCount>
OUTRIDER_INLINE void unrolled(const auto& use) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>)
      OUTRIDER_INLINE_LAMBDA { (use.template operator()<kIndex>(), ...); }(std::make_integer_sequence<int, kCount>());
}

constexpr int mixed_lane(int lane, int pick) { return lane / 4 * 4 + pick % 4 + pick / 4 * kLanes; }

// Each quad takes four of the eight words that x's and y's have together.
template <int kA, int kB, int kC, int kD, class Vector>
OUTRIDER_INLINE Vector mix(Vector x, Vector y) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) OUTRIDER_INLINE_LAMBDA {
    constexpr int kPicks[] = {kA, kB, kC, kD};
    return __builtin_shufflevector(x, y, mixed_lane(kLane, kPicks[kLane % 4])...);
  }(std::make_integer_sequence<int, kLanes>());
}

// Word j of a quad of vector i becomes word i of that quad of vector j.
OUTRIDER_INLINE FourWords transposed(Words first, Words second, Words third, Words fourth) {
  const Words a = mix<0, 4, 1, 5>(first, second);
  const Words b = mix<2, 6, 3, 7>(first, second);
  const Words c = mix<0, 4, 1, 5>(third, fourth);
  const Words d = mix<2, 6, 3, 7>(third, fourth);
  return {mix<0, 1, 4, 5>(a, c), mix<2, 3, 6, 7>(a, c), mix<0, 1, 4, 5>(b, d), mix<2, 3, 6, 7>(b, d)};
}

// The FP16 number in the low half of each word.
OUTRIDER_INLINE Floats low_half(Words x) { return widen(__builtin_convertvector(x, Halves)); }

OUTRIDER_INLINE Floats byte_value(Words x, int byte) { return to_floats(as<Ints>(x >> (8 * byte) & 255)); }

// Moves `bits` bits of each byte from bit `from` to bit `to`, and clears the others.
OUTRIDER_INLINE Words moved_bits(Words x, int bits, int from, int to) {
  return (from > to ? x >> (from - to) : x << (to - from)) & (((1U << bits) - 1) << to) * kEachByte;
}

// The part of a reader for generic_blocks.h that does not depend on the layout.
struct VectorNumbers {
  using Word = Words;
#ifdef __AVX512VBMI__
  using Tables = RegisterTables;
#endif

  OUTRIDER_INLINE static Floats number(Words x) { return to_floats(as<Ints>(x)); }
  OUTRIDER_INLINE static Floats from_bits(Words x) { return as<Floats>(x); }
  OUTRIDER_INLINE static Words grid(Words index) { return gather(kCodeBooks.points, index); }
};

// The four quantised types that generic_blocks.h leaves out. A code of Q8_0 is its quant plus 128.
template <WeightType kType>
struct NativeFormat : generic::Basics<kType, kType == WeightType::Q8_0 ? 2 : 0> {
  using enum WeightType;
  static constexpr int kCodeBits = kType == Q4_K ? 4 : kType == Q5_K ? 5 : kType == Q6_K ? 6 : 8;
  static constexpr int kParts = kType == Q6_K ? 2 : 1;
  static constexpr bool kHasMinimum = kCodeBits < 6;
  static constexpr int quant(int code) { return kHasMinimum ? code : code - (1 << (kCodeBits - 1)); }
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
