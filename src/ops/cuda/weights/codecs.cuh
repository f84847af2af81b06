// One codec for each weight type: how a lane's share of a slab becomes tensor-core input. ops/tiles has the layouts.
//
// Slab(chunk, slab, lane) loads the share, from shared or global memory. With half 0 for row g and 1 for row g + 8:
//   weights(block, half)  the lane's 8 weights, dequantised to FP16 pairs, for FP16 MMAs
//   quants(block, half)   the same as signed bytes in the order of quant_column(), for the INT8 MMAs of routed experts
//   scales(block, half)   what multiplies those quants; only quantised types have these last two
#pragma once

#include "ops/cuda/primitives/instructions.cuh"
#include "ops/tiles/generic_chunk.h"
#include "ops/tiles/native_chunk.h"

namespace outrider::ops::cuda {

// Each file of kernels has its own copy, since they are not linked together.
static __device__ const CodeBooks kDeviceCodeBooks = kCodeBooks;

struct GpuMachine {
  OUTRIDER_DEVICE static Word pick_bytes(Word low, Word high, Word selector) {
    Word word = 0;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
    return word;
  }
  OUTRIDER_DEVICE static float from_half(Word word) { return __half2float(__ushort_as_half(word)); }
  OUTRIDER_DEVICE static float from_bits(Word word) { return __uint_as_float(word); }
  OUTRIDER_DEVICE static Word grid(Word index) { return __ldg(kDeviceCodeBooks.points + index); }
};

template <class Format>
using GpuShare = GenericShare<Format, GpuMachine>;

namespace codec_detail {

inline constexpr Word kNibbles = 0x0f0f0f0fU;
inline constexpr Word kSignBits = 0x80808080U;

// A byte b under the exponent byte 0x64 is the FP16 number 1024 + b.
OUTRIDER_DEVICE half2 bytes_to_halves(Word bytes, Word selector, float offset) {
  return __hsub2(as_halves(__byte_perm(bytes, 0x64646464U, selector)), __float2half2_rn(1024 + offset));
}

OUTRIDER_DEVICE Pairs unpack(uint2 bytes, float offset, auto&& scale) {
  return {as_word(scale(bytes_to_halves(bytes.x, 0x4240, offset))),
          as_word(scale(bytes_to_halves(bytes.y, 0x4240, offset))),
          as_word(scale(bytes_to_halves(bytes.x, 0x4341, offset))),
          as_word(scale(bytes_to_halves(bytes.y, 0x4341, offset)))};
}

// (word & mask) | other in one instruction, which the compiler does not find when both are constants.
OUTRIDER_DEVICE Word select_bits(Word word, Word mask, Word other) {
  Word result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(other));
  return result;
}

OUTRIDER_DEVICE Pairs unpack_nibbles(Word word, Word zero_point, auto&& scale) {
  Pairs pairs;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const half2 first = as_halves(select_bits(word >> (8 * i), 0x000f000fU, 0x64006400U));
    // Bits 4 to 7 of the FP16 number 64 count in ones, so the second nibble needs no shift.
    const half2 second = as_halves(select_bits(word >> (8 * i), 0x00f000f0U, 0x54005400U));
    pairs[2 * i] = as_word(scale(__hsub2(first, as_halves(0x64006400U + zero_point * 0x00010001U))));
    pairs[2 * i + 1] = as_word(scale(__hsub2(second, as_halves(0x54005400U + zero_point * 0x00100010U))));
  }
  return pairs;
}

OUTRIDER_DEVICE Pairs each(Pairs pairs, auto&& scale) {
#pragma unroll
  for (Word& pair : pairs) pair = as_word(scale(as_halves(pair)));
  return pairs;
}

OUTRIDER_DEVICE Word move_bits(Word word, int from, int to) {
  return from > to ? word >> (from - to) : word << (to - from);
}

// Gives factor * (byte - offset) by one FMA. Nothing is rounded, since the factor has only the digits of an FP16
// number.
OUTRIDER_DEVICE float scaled_byte(Word word, int index, float factor, float offset = 0) {
  const float raised = __uint_as_float(__byte_perm(word, 0x47000000U, 0x7404 + 16 * index));  // by 2^15
  return fmaf(raised, factor, factor * -(0x1p15F + offset));
}

}  // namespace codec_detail

template <WeightType Type>
struct Slab;

template <WeightType Type>
  requires(Type == WeightType::F16 || Type == WeightType::BF16)
struct Slab<Type> {
  std::array<uint4, 4> values;

  OUTRIDER_DEVICE Slab(const std::byte* chunk, int /*slab*/, int lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = at<uint4>(lane_bytes(chunk, i, lane));
  }

  OUTRIDER_DEVICE static Word convert(Word pair) {
    if constexpr (Type == WeightType::F16) return pair;
    return pack_halves(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U));
  }

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    const uint4 v = values[2 * block + half];
    return {convert(v.x), convert(v.y), convert(v.z), convert(v.w)};
  }
};

template <>
struct Slab<WeightType::Q8_0> {
  std::array<uint4, 2> bytes;
  std::array<half2, 2> factors;

  OUTRIDER_DEVICE Slab(const std::byte* chunk, int slab, int lane) {
#pragma unroll
    for (int block = 0; block < 2; ++block) bytes[block] = at<uint4>(lane_bytes(chunk, 2 * slab + block, lane));
    const uint2 both = at<uint2>(q8_scales(chunk, slab, lane / 4));
    factors = {as_halves(both.x), as_halves(both.y)};
  }

  OUTRIDER_DEVICE uint2 stored(int block, int half) const {
    return half == 0 ? uint2{bytes[block].x, bytes[block].y} : uint2{bytes[block].z, bytes[block].w};
  }

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    const half2 scale = half == 0 ? __low2half2(factors[block]) : __high2half2(factors[block]);
    return codec_detail::unpack(stored(block, half), 128, [&](const half2& quant) { return __hmul2(quant, scale); });
  }

  OUTRIDER_DEVICE uint2 quants(int block, int half) const {
    return {stored(block, half).x ^ codec_detail::kSignBits, stored(block, half).y ^ codec_detail::kSignBits};
  }

  OUTRIDER_DEVICE float2 scales(int block, int half) const {
    return {half == 0 ? __low2float(factors[block]) : __high2float(factors[block]), 0};
  }
};

template <WeightType Type>
  requires(Type == WeightType::Q4_K || Type == WeightType::Q5_K)
struct Slab<Type> {
  std::array<Word, 4> nibbles;
  Word high = 0;
  std::array<uint4, 2> headers;
  int index;

  OUTRIDER_DEVICE Slab(const std::byte* chunk, int slab, int lane) : index(slab) {
    const uint4 low = at<uint4>(lane_bytes(chunk, slab, lane));
    nibbles = {low.x, low.y, low.z, low.w};
    if constexpr (Type == WeightType::Q5_K) high = at<Word>(q5_high_bits(chunk, slab, lane));
#pragma unroll
    for (int half = 0; half < 2; ++half) headers[half] = at<uint4>(k_header(chunk, lane / 4 + 8 * half));
  }

  OUTRIDER_DEVICE Word factors(int half) const {
    const uint4 h = headers[half];
    if (index == 3) return (h.y >> 6 & 0x03030303U) | (h.z >> 4 & 0x0c0c0c0cU) | (h.w >> 2 & 0x30303030U);
    const Word later = index == 1 ? h.z : h.w;
    return (index == 0 ? h.y : later) & 0x3f3f3f3fU;
  }

  OUTRIDER_DEVICE uint2 quants(int block, int half) const {
    using namespace codec_detail;
    const int word = 2 * block + half;
    const uint2 low{nibbles[word] & kNibbles, nibbles[word] >> 4 & kNibbles};
    if constexpr (Type == WeightType::Q4_K) return low;
    return {select_bits(move_bits(high, 2 * word, 4), 0x10101010U, low.x),
            select_bits(move_bits(high, 2 * word + 1, 4), 0x10101010U, low.y)};
  }

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    using namespace codec_detail;
    const half2 both =
        __hmul2(bytes_to_halves(factors(half), block == 0 ? 0x4140 : 0x4342, 0), as_halves(headers[half].x));
    const auto scale = [&](const half2& quant) { return __hfma2(quant, __low2half2(both), __high2half2(both)); };
    return Type == WeightType::Q5_K ? unpack(quants(block, half), 0, scale)
                                    : unpack_nibbles(nibbles[2 * block + half], 0, scale);
  }

  // The scale and the negated minimum.
  OUTRIDER_DEVICE float2 scales(int block, int half) const {
    const float2 d = __half22float2(as_halves(headers[half].x));
    return {codec_detail::scaled_byte(factors(half), 2 * block, d.x),
            codec_detail::scaled_byte(factors(half), 2 * block + 1, d.y)};
  }
};

template <>
struct Slab<WeightType::Q6_K> {
  std::array<Word, 4> nibbles;
  uint2 high;
  uint2 factors;
  half2 d;
  Word selector;  // of this lane's scale in the first block

  OUTRIDER_DEVICE Slab(const std::byte* chunk, int slab, int lane)
      : high(at<uint2>(q6_high_bits(chunk, slab, lane))),
        factors(at<uint2>(q6_scales(chunk, slab, lane / 4))),
        d(at<half2>(q6_factors(chunk, lane / 4))),
        selector(lane % 4 < 2 ? 0x4040 : 0x4141) {
    const uint4 low = at<uint4>(lane_bytes(chunk, slab, lane));
    nibbles = {low.x, low.y, low.z, low.w};
  }

  OUTRIDER_DEVICE uint2 stored(int block, int half) const {
    using namespace codec_detail;
    const Word low = nibbles[2 * block + half];
    const Word top = block == 0 ? high.x : high.y;
    return {select_bits(move_bits(top, 4 * half, 4), 0x30303030U, low & kNibbles),
            select_bits(move_bits(top, 4 * half + 2, 4), 0x30303030U, low >> 4 & kNibbles)};
  }

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    const half2 factor =
        codec_detail::bytes_to_halves(half == 0 ? factors.x : factors.y, selector + block * 0x202, 128);
    const half2 scale = __hmul2(factor, half == 0 ? __low2half2(d) : __high2half2(d));
    return codec_detail::unpack(stored(block, half), 32, [&](const half2& quant) { return __hmul2(quant, scale); });
  }

  OUTRIDER_DEVICE uint2 quants(int block, int half) const {
    const auto minus_32 = [](Word bytes) { return (bytes + 0x60606060U) ^ codec_detail::kSignBits; };
    return {minus_32(stored(block, half).x), minus_32(stored(block, half).y)};
  }

  // The scales of the block's first and second 16 columns.
  OUTRIDER_DEVICE float2 scales(int block, int half) const {
    const float factor = half == 0 ? __low2float(d) : __high2float(d);
    const Word word = half == 0 ? factors.x : factors.y;
    return {codec_detail::scaled_byte(word, 2 * block, factor, 128),
            codec_detail::scaled_byte(word, 2 * block + 1, factor, 128)};
  }
};

template <WeightType Type>
  requires(is_generic(Type))
struct Slab<Type> {
  using Format = FormatOf<Type>;
  GpuShare<Format> share;

  OUTRIDER_DEVICE Slab(const std::byte* chunk, int slab, int lane) : share(chunk, slab, lane) {}

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    [[maybe_unused]] const float scale = share.scale(block, half, share.own_part());
    if constexpr (Type == WeightType::MXFP8) {
      const auto large = [&](int row) { return __uint_as_float(share.exponent(block, row) << 23) * 0x1p8F; };
      const half2 both = as_halves(pack_halves(large(0), large(1)));
      const half2 factor = half == 0 ? __low2half2(both) : __high2half2(both);
      return codec_detail::each(share.shrunk_floats(block, half), [&](const half2& x) { return __hmul2(x, factor); });
    } else if constexpr (!is_quantised(Type)) {
      // A whole matrix may share the scale, and would share its rounding error, so what FP16 leaves over is kept too.
      const float large = scale * 0x1p8F;
      const half2 most = as_halves(pack_halves(large, large));
      const half2 rest = __float2half2_rn(large - __low2float(most));
      return codec_detail::each(share.shrunk_floats(block, half),
                                [&](const half2& x) { return __hfma2(x, most, __hmul2(x, rest)); });
    } else if constexpr (GpuShare<Format>::kIsE2m1) {
      const half2 factor = as_halves(pack_halves(scale, scale));
      return codec_detail::each(share.shrunk_floats(block, half),
                                [&](const half2& x) { return __hmul2(__hmul2(x, __float2half2_rn(0x1p15F)), factor); });
    } else if constexpr (GpuShare<Format>::kIsInt4) {
      const half2 factor = as_halves(pack_halves(scale, scale));
      const Pairs pairs = codec_detail::unpack_nibbles(share.paired_nibbles(block, half), share.zero_point(block, half),
                                                       [&](const half2& quant) { return __hmul2(quant, factor); });
      return {pairs[0], pairs[2], pairs[1], pairs[3]};
    } else {
      constexpr int kOffset = GpuShare<Format>::unsigned_offset();
      const EightBytes bytes = share.template quants<kOffset>(block, half);
      const half2 both = as_halves(pack_halves(scale, negated_minimum(block, half, share.own_part())));
      return codec_detail::unpack({bytes[0], bytes[1]}, kOffset, [&](const half2& quant) {
        return __hfma2(quant, __low2half2(both), __high2half2(both));
      });
    }
  }

  OUTRIDER_DEVICE uint2 quants(int block, int half) const {
    const EightBytes bytes = share.template quants<0>(block, half);
    return {bytes[0], bytes[1]};
  }

  // The scales of the block's two halves if it has two, or else the scale and the negated minimum.
  OUTRIDER_DEVICE float2 scales(int block, int half) const {
    return {share.scale(block, half, 0),
            Format::kParts == 2 ? share.scale(block, half, 1) : negated_minimum(block, half, 0)};
  }

  OUTRIDER_DEVICE float negated_minimum([[maybe_unused]] int block, [[maybe_unused]] int half,
                                        [[maybe_unused]] int part) const {
    if constexpr (Format::kHasMinimum) {
      return share.negated_minimum(block, half, part);
    } else {
      return 0;
    }
  }
};

// Without their chunk's factor, weights are exact in FP16 and quicker to unpack. The factor then goes on the sums.
template <WeightType Type>
  requires(has_chunk_factor(Type))
struct SlabBeforeFactor {
  GpuShare<FormatOf<Type>> share;

  OUTRIDER_DEVICE SlabBeforeFactor(const std::byte* chunk, int slab, int lane) : share(chunk, slab, lane) {}

  OUTRIDER_DEVICE float factor(int half) const {
    return share.factor(half) * (Type == WeightType::FP8 ? 0x1p8F : 0x1p7F);
  }

  OUTRIDER_DEVICE Pairs weights(int block, int half) const {
    if constexpr (Type == WeightType::FP8) {
      return share.shrunk_floats(block, half);
    } else {
      const half2 both = __hmul2(as_halves(share.shrunk_scales(block)), __float2half2_rn(0x1p15F));
      const half2 scale = half == 0 ? __low2half2(both) : __high2half2(both);
      return codec_detail::each(share.shrunk_floats(block, half), [&](const half2& x) { return __hmul2(x, scale); });
    }
  }
};

// A block of 32 columns as the left operands of two m16n8k16 MMAs.
OUTRIDER_DEVICE std::array<Fragment, 2> fragments(const auto& slab, int block) {
  const Pairs upper = slab.weights(block, 0);
  const Pairs lower = slab.weights(block, 1);
  return {Fragment{upper[0], lower[0], upper[1], lower[1]}, Fragment{upper[2], lower[2], upper[3], lower[3]}};
}

template <WeightType Type>
struct TypeTag {
  static constexpr WeightType kType = Type;
};

#pragma nv_exec_check_disable
template <class Use, class... Format>
__host__ __device__ __forceinline__ void with_generic_type(generic::List<Format...> /*codes*/, WeightType type,
                                                           Use& use) {
  static_cast<void>(((type == Format::kType && (use(TypeTag<Format::kType>{}), true)) || ...));
}

// Calls `use` with the type as a TypeTag. A kernel needs as many registers as its most demanding type, so the generic
// types are compiled only into a separate instance of each kernel, which has `AllTypes`. The others may have one
// of them `Also`.
#pragma nv_exec_check_disable
template <bool AllTypes, WeightType... Also, class Use>
__host__ __device__ __forceinline__ void with_type(WeightType type, Use&& use) {
  switch (type) {
    case WeightType::F16:
      return use(TypeTag<WeightType::F16>{});
    case WeightType::BF16:
      return use(TypeTag<WeightType::BF16>{});
    case WeightType::Q8_0:
      return use(TypeTag<WeightType::Q8_0>{});
    case WeightType::Q4_K:
      return use(TypeTag<WeightType::Q4_K>{});
    case WeightType::Q5_K:
      return use(TypeTag<WeightType::Q5_K>{});
    case WeightType::Q6_K:
      return use(TypeTag<WeightType::Q6_K>{});
    default:
      if constexpr (AllTypes) {
        with_generic_type(generic::All{}, type, use);
      } else if constexpr (sizeof...(Also) > 0) {
        use(TypeTag<Also...>{});
      }
  }
}

}  // namespace outrider::ops::cuda
