#include "ops/cpu/regrouped.h"

#include <array>
#include <cstdint>
#include <cstring>

namespace outrider::ops::cpu {
namespace {

constexpr int kBlocks = 8;
constexpr int kGroups = 8;

template <int kBits>
using QuantWords = std::array<std::uint32_t, std::size_t{kBlocks} * kBits>;

// Where a file keeps the low four bits of a group's quants, and the others.
struct FilePlace {
  int low_word;
  int low_shift;
  int high_word;
  int high_shift;
};

template <int kBits>
constexpr FilePlace file_place(int block, int group) {
  if (kBits == 6) {
    return {block / 4 * 16 + block % 2 * 8 + group, block / 2 % 2 * 4, 32 + block / 4 * 8 + group, block % 4 * 2};
  }
  return {(kBits - 4 + block / 2) * 8 + group, block % 2 * 4, group, block};
}

template <int kBits>
constexpr std::uint32_t kHighBits = ((1U << (kBits - 4)) - 1) * 0x01010101;

// The inverse of regrouped_quants().
template <int kBits>
void put_block(const std::array<std::uint32_t, kGroups>& groups, std::uint32_t* words) {
  if constexpr (kBits == 4) {
    for (std::size_t i = 0; i < 4; ++i) words[i] = groups[2 * i] | groups[2 * i + 1] << 4;
  } else if constexpr (kBits == 5) {
    for (int i = 0; i < 3; ++i) words[i] = groups[i] | (groups[5 + i] & 0x07070707) << 5;
    words[3] = groups[3] | (groups[5] & 0x18181818) << 2 | (groups[7] & 0x08080808) << 4;
    words[4] = groups[4] | (groups[6] & 0x18181818) << 2 | (groups[7] & 0x10101010) << 3;
  } else {
#pragma GCC unroll 6
    for (int i = 0; i < 6; ++i) words[i] = groups[i + i / 3] | (groups[i / 3 * 4 + 3] >> i % 3 * 2 & 0x03030303) << 6;
  }
}

template <int kBits>
QuantWords<kBits> from_file(const QuantWords<kBits>& file) {
  QuantWords<kBits> words;
  for (int block = 0; block < kBlocks; ++block) {
    const FilePlace first = file_place<kBits>(block, 0);
    std::array<std::uint32_t, kGroups> groups;
    for (int group = 0; group < kGroups; ++group) {
      groups[group] = (file[first.low_word + group] >> first.low_shift & 0x0f0f0f0f) |
                      (file[first.high_word + group] >> first.high_shift & kHighBits<kBits>) << 4;
    }
    put_block<kBits>(groups, &words[block * kBits]);
  }
  return words;
}

template <int kBits>
QuantWords<kBits> to_file(const QuantWords<kBits>& words) {
  QuantWords<kBits> file{};
  for (int block = 0; block < kBlocks; ++block) {
    for (int group = 0; group < kGroups; ++group) {
      const std::uint32_t quants = regrouped_quants<kBits>([&](int i) { return words[block * kBits + i]; }, group);
      const FilePlace place = file_place<kBits>(block, group);
      file[place.low_word] |= (quants & 0x0f0f0f0f) << place.low_shift;
      file[place.high_word] |= (quants >> 4 & kHighBits<kBits>) << place.high_shift;
    }
  }
  return file;
}

template <int kBits>
void reorder_blocks(bool for_file, std::span<std::byte> row, std::size_t block_bytes) {
  for (std::size_t at = kFirstQuantByte<kBits>; at < row.size(); at += block_bytes) {
    QuantWords<kBits> words;
    std::memcpy(words.data(), &row[at], sizeof words);
    words = for_file ? to_file<kBits>(words) : from_file<kBits>(words);
    std::memcpy(&row[at], words.data(), sizeof words);
  }
}

void reorder(bool for_file, WeightType type, std::span<std::byte> row) {
  if (type == WeightType::Q4_K) reorder_blocks<4>(for_file, row, block_size(type).bytes);
  if (type == WeightType::Q5_K) reorder_blocks<5>(for_file, row, block_size(type).bytes);
  if (type == WeightType::Q6_K) reorder_blocks<6>(for_file, row, block_size(type).bytes);
}

}  // namespace

void regroup(WeightType type, std::span<std::byte> rows) { reorder(false, type, rows); }
void ungroup(WeightType type, std::span<std::byte> rows) { reorder(true, type, rows); }

}  // namespace outrider::ops::cpu
