// How each quantised type is read from a panel, in which lane i holds the words of row i.
//
// A span is kExpertSplitColumns columns: one block of a K type, or up to eight of Q8_0. Within it, a block is
// kInputBlock columns and a group is the four columns of one word. quants() gives a group as unsigned bytes up to
// kTopQuant, and pairs() gives its even or its odd columns in 16 bits. Both are offset() above the true quants.
#pragma once

#include <cstddef>

#include "ops/cpu/kernels/simd.h"
#include "ops/cpu/regrouped.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {

inline constexpr int kSpanBlocks = kExpertSplitColumns / kInputBlock;
inline constexpr int kBlockGroups = kInputBlock / 4;

// The rows of one of a panel's two vectors. Offsets are those within the file's block.
struct Span {
  const std::byte* start;
  int vector;

  [[nodiscard]] OUTRIDER_INLINE Words words(std::ptrdiff_t offset) const {
    return load<Words>(start + offset * kPanelRows + vector * sizeof(Words));
  }
  [[nodiscard]] OUTRIDER_INLINE Floats half(std::ptrdiff_t offset) const {
    return widen(load<Halves>(start + offset * kPanelRows + vector * sizeof(Halves)));
  }
};

OUTRIDER_INLINE Words even_or_odd(Words bytes, int odd) {
  return odd == 0 ? bytes & 0x00ff00ff : as<Words>(as<Pairs>(bytes) >> 8);
}

class Q8 {
 public:
  static constexpr int kBlockBytes = 34 * kPanelRows;
  static constexpr int kScalesAhead = 0;  // of the quants, in bytes
  static constexpr int kParts = 1;        // of a block, each with its own scale
  static constexpr bool kHasMinimum = false;
  static constexpr int kTopQuant = 127;

  OUTRIDER_INLINE explicit Q8(Span span) : span_(span) {}
  OUTRIDER_INLINE static int offset() { return 0; }
  OUTRIDER_INLINE static int start(const InputBlock& /*input*/, int /*part*/) { return 0; }
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int block, int /*part*/) const { return span_.half(34L * block); }
  // These are signed, which only NEON multiplies.
  [[nodiscard]] OUTRIDER_INLINE Words quants(int block, int group) const {
    return span_.words(34L * block + 2 + 4L * group);
  }
  [[nodiscard]] OUTRIDER_INLINE Words pairs(int block, int group, int odd) const {
    // Read from one byte earlier, the even columns are the upper halves too.
    const Span shifted{span_.start + odd - 1, span_.vector};
    return as<Words>(as<SignedPairs>(shifted.words(34L * block + 2 + 4L * group)) >> 8);
  }

 private:
  Span span_;
};

template <int kBits>
class Regrouped {
 public:
  static constexpr int kTopQuant = (1 << kBits) - 1;

  OUTRIDER_INLINE explicit Regrouped(Span span) : span_(span) {}
  [[nodiscard]] OUTRIDER_INLINE Words quants(int block, int group) const {
    return regrouped_quants<kBits>([&](int index) { return word(block, index); }, group);
  }
  [[nodiscard]] OUTRIDER_INLINE Words pairs(int block, int group, int odd) const {
    if constexpr (kBits != 4) return even_or_odd(quants(block, group), odd);
    const int nibble = 2 * odd + group % 2;
    const auto shifted = as<Words>(as<Pairs>(word(block, group / 2)) >> 4 * nibble);
    return nibble == 3 ? shifted : shifted & 0x000f000f;
  }

 protected:
  [[nodiscard]] OUTRIDER_INLINE const Span& span() const { return span_; }

 private:
  [[nodiscard]] OUTRIDER_INLINE Words word(int block, int index) const {
    return span_.words(kFirstQuantByte<kBits> + 4L * kBits * block + 4L * index);
  }

  Span span_;
};

template <int kBits>
class Q4OrQ5 : public Regrouped<kBits> {
 public:
  static constexpr int kBlockBytes = (2 + 4 * kBits) * kPanelRows;
  static constexpr int kScalesAhead = 0;
  static constexpr int kParts = 1;
  static constexpr bool kHasMinimum = true;

  OUTRIDER_INLINE explicit Q4OrQ5(Span span)
      : Regrouped<kBits>(span), scale_unit_(span.half(0)), minimum_unit_(-span.half(2)) {
    const Words first = span.words(4);
    const Words second = span.words(8);
    const Words third = span.words(12);
    scales_[0] = first & 0x3f3f3f3f;
    minima_[0] = second & 0x3f3f3f3f;
    scales_[1] = (third & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    minima_[1] = (third >> 4 & 0x0f0f0f0f) | (second >> 2 & 0x30303030);
  }
  OUTRIDER_INLINE static int offset() { return 0; }
  OUTRIDER_INLINE static int start(const InputBlock& /*input*/, int /*part*/) { return 0; }
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int block, int /*part*/) const {
    return scale_unit_ * factor(scales_[block >> 2], block);
  }
  [[nodiscard]] OUTRIDER_INLINE Floats negated_minimum(int block, int /*part*/) const {
    return minimum_unit_ * factor(minima_[block >> 2], block);
  }

 private:
  OUTRIDER_INLINE static Floats factor(Words four, int block) {
    return to_floats(as<Ints>(shift_right(four, 8 * (block & 3)) & 0xff));
  }

  Floats scale_unit_;
  Floats minimum_unit_;
  Words scales_[2];
  Words minima_[2];
};

class Q6 : public Regrouped<6> {
 public:
  static constexpr int kBlockBytes = 210 * kPanelRows / kSpanBlocks;
  static constexpr int kScalesAhead = 192 * kPanelRows;
  static constexpr int kParts = 2;
  static constexpr bool kHasMinimum = false;

  OUTRIDER_INLINE explicit Q6(Span span) : Regrouped(span), scale_unit_(span.half(208)) {}
  OUTRIDER_INLINE static int offset() { return 32; }
  OUTRIDER_INLINE static int start(const InputBlock& input, int part) { return input.offset_starts[part]; }
  [[nodiscard]] OUTRIDER_INLINE Floats scale(int block, int part) const {
    const Words two = shift_right(span().words(192 + 4L * (block >> 1)), 16 * (block & 1));
    return scale_unit_ * to_floats(as<Ints>(two << (24 - 8 * part)) >> 24);
  }

 private:
  Floats scale_unit_;
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
