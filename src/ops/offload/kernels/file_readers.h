// The readers of reader.h for rows as a file stores them. Each transposes one stored block of its rows into the
// first-level cache, 16 bytes of a row at a time. Lane i holds row i.
#pragma once

#include <cstddef>

#include "ops/offload/kernels/reader.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

// A reader for generic_blocks.h. Its loads overlap where the block is no multiple of 16 bytes, so none leaves the
// block.
template <class Format>
class TransposedBlock : public VectorNumbers {
 public:
  static constexpr int kBytes = block_size(Format::kType).bytes;

  OUTRIDER_INLINE explicit TransposedBlock(const Rows& rows) {
    if constexpr (kSkew != 0) first_ = read(rows, 0).words[0];
    if constexpr (kWordsEnd < kBytes) last_ = read(rows, kBytes - 16).words[3];
    OUTRIDER_UNROLL
    for (int next = 0; next < kWords; next += 4) {
      const int first = smaller(next, kWords - 4);
      const FourWords four = read(rows, kSkew + 4 * first);
      OUTRIDER_UNROLL
      for (int i = next - first; i < 4; ++i) words_[first + i] = four.words[i];
    }
  }

  [[nodiscard]] OUTRIDER_INLINE Words word(std::ptrdiff_t at) const {
    return *reinterpret_cast<const Words*>(reinterpret_cast<const std::byte*>(words_) + (at - kSkew) * kLanes);
  }
  [[nodiscard]] OUTRIDER_INLINE Words pair(int at) const { return bytes_from(at) & 0xffff; }
  [[nodiscard]] OUTRIDER_INLINE Words byte(int at) const { return bytes_from(at) & 0xff; }
  [[nodiscard]] OUTRIDER_INLINE Floats half(int at) const { return low_half(bytes_from(at)); }

 private:
  static constexpr int kSkew = Format::kUnits.words_begin % 4;
  static constexpr int kWords = (kBytes - kSkew) / 4;
  static constexpr int kWordsEnd = kSkew + 4 * kWords;

  OUTRIDER_INLINE static FourWords read(const Rows& rows, int at) {
    const auto row = [&](int index) OUTRIDER_INLINE_LAMBDA {
      return load_quads(rows.start + index * rows.stride + at, 4 * rows.stride);
    };
    return transposed(row(0), row(1), row(2), row(3));
  }

  [[nodiscard]] OUTRIDER_INLINE Words bytes_from(int at) const {
    if (at < kSkew) return first_ >> (8 * at);
    if (at >= kWordsEnd) return last_ >> (8 * (at + 4 - kBytes));
    return words_[(at - kSkew) / 4] >> ((at - kSkew) % 4 * 8);
  }

  Words words_[kWords];
  Words first_{};  // the block's first four bytes, and its last
  Words last_{};
};

template <class StoredFormat>
class FileReader {
 public:
  using Format = StoredFormat;
  static constexpr int kBlocks = kBlocksOf<Format>;
  static constexpr int kBytes = TransposedBlock<Format>::kBytes;
  static constexpr int kUnrolled = kBlocks > 1 ? 2 : 1;
  static constexpr bool kInQuantOrder = false;

  OUTRIDER_INLINE explicit FileReader(const Rows& rows) : stored_(rows) {}

  template <int kOdd, int kOctet>
  [[nodiscard]] OUTRIDER_INLINE Codes<Words> codes(int slab) const {
    return whole_codes<Format>(stored_, 2 * slab + kOdd, kOctet);
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int slab, int part) const {
    return Format::scale(stored_, 2 * slab + kOdd, part);
  }
  template <int kOdd>
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int slab, int part) const {
    return Format::negated_minimum(stored_, 2 * slab + kOdd, part);
  }

 private:
  TransposedBlock<Format> stored_;
};

// How a file stores the types of NativeFormat, in the terms of generic_blocks.h.

struct FileQ8 : NativeFormat<WeightType::Q8_0> {
  OUTRIDER_INLINE static Codes<Words> codes(const auto& r, int /*block*/, int octet) {
    return {r.word(2 + 8 * octet) ^ 128 * kEachByte, r.word(6 + 8 * octet) ^ 128 * kEachByte};
  }
  OUTRIDER_INLINE static Floats scale(const auto& r, int /*block*/, int /*part*/) { return r.half(0); }
};

// Two FP16 factors, 12 bytes of 6-bit scales and minima, for Q5_K 32 bytes of fifth bits, and then 32 bytes of nibbles
// for each two blocks.
template <WeightType kType>
struct FileQ4OrQ5 : NativeFormat<kType> {
  OUTRIDER_INLINE static Codes<Words> codes(const auto& r, int block, int octet) {
    constexpr int kNibbles = kType == WeightType::Q4_K ? 16 : 48;
    const auto group = [&](int at) OUTRIDER_INLINE_LAMBDA {
      const Words low = moved_bits(r.word(kNibbles + block / 2 * 32 + at), 4, block % 2 * 4, 0);
      return kType == WeightType::Q4_K ? low : low | moved_bits(r.word(16 + at), 1, block, 4);
    };
    return {group(8 * octet), group(8 * octet + 4)};
  }
  OUTRIDER_INLINE static Floats six_bits(const auto& r, int block, int minimum) {
    const Words own = r.word(4 + 4 * minimum);
    const Words later = moved_bits(r.word(12), 4, 4 * minimum, 0) | moved_bits(own, 2, 6, 4);
    return byte_value(block < 4 ? moved_bits(own, 6, 0, 0) : later, block % 4);
  }
  OUTRIDER_INLINE static Floats scale(const auto& r, int block, int /*part*/) {
    return r.half(0) * six_bits(r, block, 0);
  }
  OUTRIDER_INLINE static Floats negated_minimum(const auto& r, int block, int /*part*/) {
    return -r.half(2) * six_bits(r, block, 1);
  }
};

// 64 bytes of nibbles for each four blocks, 32 bytes of their upper two bits, 16 signed scales and an FP16 factor.
struct FileQ6 : NativeFormat<WeightType::Q6_K> {
  OUTRIDER_INLINE static Codes<Words> codes(const auto& r, int block, int octet) {
    const auto group = [&](int at) OUTRIDER_INLINE_LAMBDA {
      return moved_bits(r.word(block / 4 * 64 + block % 2 * 32 + at), 4, block % 4 / 2 * 4, 0) |
             moved_bits(r.word(128 + block / 4 * 32 + at), 2, block % 4 * 2, 4);
    };
    return {group(8 * octet), group(8 * octet + 4)};
  }
  OUTRIDER_INLINE static Floats scale(const auto& r, int block, int part) {
    const Words on_top = r.word(192 + block / 2 * 4) << (24 - block % 2 * 16 - 8 * part);
    return r.half(208) * to_floats(as<Ints>(on_top) >> 24);
  }
};

// Most files hold these types, so their loops are unrolled until every shift is a constant.
template <class Format>
struct UnrolledFileReader : FileReader<Format> {
  using FileReader<Format>::FileReader;
  static constexpr int kUnrolled = kBlocksOf<Format>;
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
