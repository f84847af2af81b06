// Reads and writes one head's keys, or its values, in a KV cache page of either type (see ops/attention.h).
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "formats/half.h"
#include "ops/attention.h"
#include "ops/cpu/kernels.h"

namespace outrider::ops::cpu {

using HeadHalves = std::array<Half, std::size_t{kPageTokens} * kLargestHead>;

class CachedHead {
 public:
  CachedHead(const Kernels& kernels, std::byte* data, int size, CacheType type)
      : kernels_(kernels), data_(data), size_(size), type_(type) {}

  void write(int offset, const float* values) const {
    if (type_ == CacheType::F16) return kernels_.to_halves(values, size_, halves() + offset * size_);
    for (int first = offset * size_; first < (offset + 1) * size_; first += kCacheBlock, values += kCacheBlock) {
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
  [[nodiscard]] Half* halves() const { return reinterpret_cast<Half*>(data_); }
  [[nodiscard]] std::int8_t* quants() const { return reinterpret_cast<std::int8_t*>(data_); }
  [[nodiscard]] Half* scales() const { return reinterpret_cast<Half*>(data_ + kPageTokens * size_); }

  const Kernels& kernels_;
  std::byte* data_;
  int size_;
  CacheType type_;
};

}  // namespace outrider::ops::cpu
