// A file spreads the bits of a Q4_K, Q5_K or Q6_K quant over words that several blocks of 32 columns share. In a panel
// each block has kBits words of its own, so one short loop with fixed shifts serves them all.
//
// A group is four columns, one in each byte of a word.
//   4 bits: word i holds groups 2i and 2i + 1.
//   5 bits: word i holds group i. The top bits of all five make up groups 5 to 7.
//   6 bits: of each three words, word i holds group i. Their top bits make up the fourth.
#pragma once

#include <cstddef>
#include <span>

#include "formats/weight_type.h"

namespace outrider::ops::cpu {

// Where the quants begin in the type's 256 columns.
template <int kBits>
inline constexpr int kFirstQuantByte = kBits == 6 ? 0 : 16;

// word(i) gives the block's word i, of one row or of a vector of rows.
template <int kBits, class Read>
[[gnu::always_inline]] inline auto regrouped_quants(const Read& word, int group) {
  if constexpr (kBits == 4) {
    return word(group / 2) >> 4 * (group % 2) & 0x0f0f0f0f;
  } else if constexpr (kBits == 5) {
    if (group < 5) return word(group) & 0x1f1f1f1f;
    const auto low = word(group - 5) >> 5 & 0x07070707;
    if (group < 7) return low | (word(group - 2) >> 2 & 0x18181818);
    return low | (word(3) >> 4 & 0x08080808) | (word(4) >> 3 & 0x10101010);
  } else {
    const int first = group / 4 * 3;
    if (group % 4 < 3) return word(first + group % 4) & 0x3f3f3f3f;
    return (word(first) >> 6 & 0x03030303) | (word(first + 1) >> 4 & 0x0c0c0c0c) | (word(first + 2) >> 2 & 0x30303030);
  }
}

constexpr bool is_regrouped(WeightType type) { return type >= WeightType::Q4_K && type <= WeightType::Q6_K; }

// Both work in place on whole blocks of the type, and leave other types as they are.
void regroup(WeightType type, std::span<std::byte> rows);
void ungroup(WeightType type, std::span<std::byte> rows);

}  // namespace outrider::ops::cpu
