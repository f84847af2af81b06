// One block of a panel times the same block of a tile's rows, by the rules of expert_arithmetic.h. The integer sums are
// exact, so every way of finding them gives the same bits.
#pragma once

#include <cstdint>

#include "ops/cpu/kernels/codecs.h"
#include "ops/cpu/kernels/tiles.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// How inputs are multiplied. 8-bit quants can go either way. NEON has no quick product of pairs, and takes them as
// their low bytes and their high bytes.
enum class Dot : std::uint8_t { Bytes, Pairs };

// A routed expert seldom has many rows.
constexpr int tile_rows(Dot dot) { return dot == Dot::Bytes && kQuantisedTileRows > 5 ? 5 : kQuantisedTileRows; }

// From here on it pays to unpack weights once for all tiles.
inline constexpr int kLeastWidenedRows = 2 * kQuantisedTileRows + 1;

template <class Codec, int kRows>
OUTRIDER_INLINE void add_bytes(const Codec (&codecs)[2], int block, int part, const InputBlock* const (&inputs)[kRows],
                               Ints (&dots)[kRows][2]) {
  constexpr int kPartGroups = kBlockGroups / Codec::kParts;
  // As many groups as 16-bit sums hold.
  constexpr int kRun = kMultipliesWholeBytes ? kPartGroups : 32767 / (2 * 127 * Codec::kTopQuant);
  OUTRIDER_UNROLL
  for (int first = part * kPartGroups; first < (part + 1) * kPartGroups; first += kRun) {
    Ints sums[kRows][2] = {};
    OUTRIDER_UNROLL
    for (int group = first; group < first + kRun; ++group) {
      const Words weights[2] = {codecs[0].quants(block, group), codecs[1].quants(block, group)};
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints first_sum = add_byte_products(sums[r][0], weights[0], inputs[r]->bytes, group);
        const Ints second_sum = add_byte_products(sums[r][1], weights[1], inputs[r]->bytes, group);
        sums[r][0] = settled(first_sum);
        sums[r][1] = settled(second_sum);
      }
    }
    OUTRIDER_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      Ints& dot = dots[i / 2][i % 2];
      const Ints sum = sums[i / 2][i % 2];
      dot = settled(kMultipliesWholeBytes ? dot + sum : add_pair_products(dot, as<Words>(sum), splat(0x00010001)));
    }
  }
}

template <class Codec, int kRows>
OUTRIDER_INLINE void add_low_and_high_bytes(const Codec (&codecs)[2], int block, int part,
                                            const InputBlock* const (&inputs)[kRows], Ints (&dots)[kRows][2]) {
  constexpr int kPartGroups = kBlockGroups / Codec::kParts;
  Ints highs[kRows][2] = {};
  OUTRIDER_UNROLL
  for (int group = part * kPartGroups; group < (part + 1) * kPartGroups; ++group) {
    const Words weights[2] = {codecs[0].quants(block, group), codecs[1].quants(block, group)};
    OUTRIDER_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      const InputBlock& input = *inputs[i / 2];
      const auto* high_bytes = reinterpret_cast<const std::int8_t*>(input.quants);
      dots[i / 2][i % 2] = add_byte_products(dots[i / 2][i % 2], weights[i % 2], input.bytes, group);
      highs[i / 2][i % 2] = add_byte_products(highs[i / 2][i % 2], weights[i % 2], high_bytes, group);
    }
  }
  OUTRIDER_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) dots[i / 2][i % 2] += highs[i / 2][i % 2] * 256;
}

template <class Codec, int kRows>
OUTRIDER_INLINE void add_pairs(const Codec (&codecs)[2], int block, int group, const InputBlock* const (&inputs)[kRows],
                               Ints (&dots)[kRows][2]) {
  OUTRIDER_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const Words weights[2] = {codecs[0].pairs(block, group, odd), codecs[1].pairs(block, group, odd)};
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints input = splat(load<std::int32_t>(inputs[r]->quants + 4L * group + 2L * odd));
      dots[r][0] = settled(add_pair_products(dots[r][0], weights[0], input));
      dots[r][1] = settled(add_pair_products(dots[r][1], weights[1], input));
    }
  }
}

template <int kParts>
OUTRIDER_INLINE float sum_of_part(const InputBlock& input, int part) {
  return kParts == 1 ? input.sum : static_cast<float>(input.offset_starts[part]) / -32;
}

template <Dot kDot, class Codec, int kRows>
OUTRIDER_INLINE void add_block(const Codec (&codecs)[2], int block, const InputBlock* const (&inputs)[kRows],
                               Floats (*sums)[2]) {
  constexpr int kPartGroups = kBlockGroups / Codec::kParts;
  Floats scaled[kRows][2];
  OUTRIDER_UNROLL
  for (int part = 0; part < Codec::kParts; ++part) {
    Ints dots[kRows][2];
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r][0] = dots[r][1] = splat(codecs[0].start(*inputs[r], part));
    if constexpr (kDot == Dot::Bytes) {
      add_bytes(codecs, block, part, inputs, dots);
    } else if constexpr (kIsNeon) {
      add_low_and_high_bytes(codecs, block, part, inputs, dots);
    } else {
      OUTRIDER_UNROLL
      for (int group = part * kPartGroups; group < (part + 1) * kPartGroups; ++group) {
        add_pairs(codecs, block, group, inputs, dots);
      }
    }
    OUTRIDER_UNROLL
    for (int v = 0; v < 2; ++v) {
      const Floats scale = codecs[v].scale(block, part);
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        scaled[r][v] = part == 0 ? scale * to_floats(dots[r][v]) : fused(scale, to_floats(dots[r][v]), scaled[r][v]);
      }
    }
  }
  OUTRIDER_UNROLL
  for (int part = 0; part < Codec::kParts; ++part) {
    if constexpr (Codec::kHasMinimum) {
      const Floats minima[2] = {codecs[0].negated_minimum(block, part), codecs[1].negated_minimum(block, part)};
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats sum = splat(sum_of_part<Codec::kParts>(*inputs[r], part));
        scaled[r][0] = fused(minima[0], sum, scaled[r][0]);
        scaled[r][1] = fused(minima[1], sum, scaled[r][1]);
      }
    }
  }
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats input_scale = splat(inputs[r]->scale);
    // As bytes, or the compiler keeps a second copy of the sums on the stack.
    store(&sums[r][0], fused(scaled[r][0], input_scale, load(&sums[r][0])));
    store(&sums[r][1], fused(scaled[r][1], input_scale, load(&sums[r][1])));
  }
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
