// Reads and writes one head's keys, or its values, in a KV cache page of any type (see ops/attention.h).
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/half.h"
#include "ops/attention.h"
#include "ops/cpu/kernels.h"
#include "ops/four_bit_cache.h"

namespace outrider::ops::cpu {

using HeadHalves = std::array<Half, std::size_t{kPageTokens} * kLargestHead>;

class CachedHead {
 public:
  CachedHead(const Kernels& kernels, std::byte* data, int size, CacheType type)
      : kernels_(kernels), data_(data), size_(size), type_(type) {}

  void write(int offset, const float* values) const {
    if (type_ == CacheType::F16) return kernels_.to_halves(values, size_, halves() + offset * size_);
    for (int first = offset * size_; first < (offset + 1) * size_; first += kCacheBlock, values += kCacheBlock) {
      if (type_ == CacheType::Q4) {
        scales()[first / kCacheBlock] = f16_from_float(round_to_four_bits(values, nibbles() + first / 2));
        continue;
      }
      float largest = 0;
      for (int i = 0; i < kCacheBlock; ++i) largest = std::max(largest, std::abs(values[i]));
      for (int i = 0; i < kCacheBlock; ++i)
        quants()[first + i] = static_cast<std::int8_t>(quantise_input(values[i], largest));
      scales()[first / kCacheBlock] = f16_from_float(input_scale(largest));
    }
  }

  void read(int first_offset, int count, Half* to) const {
    if (type_ == CacheType::F16) {
      std::copy_n(halves() + first_offset * size_, count * size_, to);
    } else if (type_ == CacheType::Q4) {
      for (int i = 0; i < count; ++i) read_nibbles((first_offset + i) * size_, to + i * size_);
    } else {
      kernels_.widen_quants(quants() + first_offset * size_, scales() + first_offset * size_ / kCacheBlock,
                            count * size_, to);
    }
  }

  // Gives the whole page as FP16: in place, or else dequantised into `room`.
  [[nodiscard]] const Half* view(HeadHalves& room) const {
    if (type_ == CacheType::F16) return halves();
    read(0, kPageTokens, room.data());
    return room.data();
  }

 private:
  // Reads one token, which begins at value `first`.
  void read_nibbles(int first, Half* to) const {
    std::array<std::int8_t, kLargestHead> levels;
    for (int block = 0; block < size_; block += kCacheBlock) {
      const std::uint8_t* bytes = nibbles() + (first + block) / 2;
      for (int i = 0; i < kFourBitBytes; ++i) {
        levels[block + i] = static_cast<std::int8_t>((bytes[i] & 15) - kFourBitOffset);
        levels[block + kFourBitBytes + i] = static_cast<std::int8_t>((bytes[i] >> 4) - kFourBitOffset);
      }
    }
    kernels_.widen_quants(levels.data(), scales() + first / kCacheBlock, size_, to);
  }

  [[nodiscard]] std::uint8_t* nibbles() const { return reinterpret_cast<std::uint8_t*>(data_); }
  [[nodiscard]] Half* halves() const { return reinterpret_cast<Half*>(data_); }
  [[nodiscard]] std::int8_t* quants() const { return reinterpret_cast<std::int8_t*>(data_); }
  [[nodiscard]] Half* scales() const {
    return reinterpret_cast<Half*>(data_ + cached_bytes(kPageTokens * size_, type_));
  }

  const Kernels& kernels_;
  std::byte* data_;
  int size_;
  CacheType type_;
};

}  // namespace outrider::ops::cpu
