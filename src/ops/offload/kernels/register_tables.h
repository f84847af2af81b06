// The grid types' look-ups as permutations of AVX-512 registers. They take the place of multiplications, and of
// gathers, which AMD's processors run in microcode.
#pragma once

#include <array>
#include <cstdint>

#include "formats/generic_blocks.h"
#include "ops/cpu/kernels/simd.h"

#ifdef __AVX512VBMI__

namespace outrider::ops::cpu::OUTRIDER_ISA {

class RegisterTables {
 public:
  // Each stored sign flips its own bits of the result, so a byte's two nibbles can be looked up apart.
  template <int kStored>
  OUTRIDER_INLINE static Codes<Words> sign_codes(Words signs) {
    constexpr auto kLow = &Codes<std::uint32_t>::low;
    constexpr auto kHigh = &Codes<std::uint32_t>::high;
    const Words high = by_nibble<kStored, 4, kHigh>(signs);
    return {by_nibble<kStored, 0, kLow>(signs), kStored == 8 ? high : high ^ by_nibble<kStored, 0, kHigh>(signs)};
  }

  // A word has the indices of two octets, and `later` picks one. The compiler looks them up once for both.
  template <int kBook, int kPoints>
  OUTRIDER_INLINE static Codes<Words> two_points(Words indices, Words ninths, int later) {
    const __mmask64 tops = has_bit(bytes_at(0x03020100, as<__m512i>(ninths)), 1);
    const __m512i first = two_columns<kBook, kPoints, 0>(as<__m512i>(indices), tops);
    const __m512i last = two_columns<kBook, kPoints, 2>(as<__m512i>(indices), tops);
    constexpr __mmask64 kOddBytes = 0xaaaaaaaaaaaaaaaa;
    const __m512i low = _mm512_mask_blend_epi8(kOddBytes, first, _mm512_slli_epi16(last, 8));
    const __m512i high = _mm512_mask_blend_epi8(kOddBytes, _mm512_srli_epi16(first, 8), last);
    const std::uint32_t nibbles = 0x0c080400 + 16 * later * kEachByte;
    return {as<Words>(bytes_at(nibbles, low)) & 15 * kEachByte, as<Words>(bytes_at(nibbles, high)) & 15 * kEachByte};
  }

 private:
  static constexpr __mmask64 kAllBytes = ~__mmask64{};

  OUTRIDER_INLINE static __mmask64 has_bit(__m512i bytes, int bit) {
    return _mm512_test_epi8_mask(bytes, _mm512_set1_epi8(static_cast<char>(bit)));
  }

  // Byte i of each word takes the word's bits from where byte i of `shifts` says.
  OUTRIDER_INLINE static __m512i bytes_at(std::uint32_t shifts, __m512i words) {
    const std::int64_t both = std::int64_t{shifts + 32 * kEachByte} << 32 | shifts;
    return _mm512_maskz_multishift_epi64_epi8(kAllBytes, _mm512_set1_epi64(both), words);
  }

  template <int kStored, int kShift, auto kHalf>
  OUTRIDER_INLINE static Words by_nibble(Words signs) {
    alignas(64) static constexpr auto kTable = [] {
      std::array<std::uint32_t, kLanes> table{};
      for (std::uint32_t i = 0; i < kLanes; ++i) table[i] = generic::sign_codes<kStored>(i << kShift).*kHalf;
      return table;
    }();
    return as<Words>(_mm512_maskz_permutexvar_epi32(kAll, as<__m512i>(signs >> kShift), load<__m512i>(kTable.data())));
  }

  // Each index becomes two nibbles of its point.
  template <int kFirst, int kPoints, int kColumn>
  OUTRIDER_INLINE static __m512i two_columns(__m512i indices, __mmask64 tops) {
    constexpr int kHalf = kPoints / 2;
    const __mmask64 upper = kHalf == 256 ? tops : has_bit(indices, kHalf);
    if constexpr (kHalf > kVectorBytes) {
      return _mm512_mask_blend_epi8(upper, two_columns<kFirst, kHalf, kColumn>(indices, tops),
                                    two_columns<kFirst + kHalf, kHalf, kColumn>(indices, tops));
    } else {
      alignas(64) static constexpr auto kTable = [] {
        std::array<std::uint8_t, kPoints> table{};
        for (int i = 0; i < kPoints; ++i) {
          const std::uint32_t columns = kCodeBooks.points[kFirst + i] >> 8 * kColumn;
          table[i] = static_cast<std::uint8_t>(columns | columns >> 4);
        }
        return table;
      }();
      const __m512i lower = _mm512_maskz_permutexvar_epi8(kAllBytes, indices, load<__m512i>(kTable.data()));
      return _mm512_mask_permutexvar_epi8(lower, upper, indices, load<__m512i>(&kTable[kHalf]));
    }
  }
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA

#endif
