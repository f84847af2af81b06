// Vectors of the instruction set being compiled, and the few operations that C++ operators do not give.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "ops/cpu/kernels.h"

#if OUTRIDER_LANES > 4
#include <immintrin.h>
#elif defined(OUTRIDER_NEON)
#include <arm_neon.h>
#endif

#define OUTRIDER_INLINE [[gnu::always_inline]] inline
#define OUTRIDER_INLINE_LAMBDA __attribute__((always_inline))
#define OUTRIDER_UNROLL _Pragma("GCC unroll 16")

namespace outrider::ops::cpu::OUTRIDER_ISA {

inline constexpr int kLanes = OUTRIDER_LANES;
inline constexpr int kVectorBytes = kLanes * 4;
inline constexpr int kPanelRows = 2 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Pairs = std::uint16_t __attribute__((vector_size(kVectorBytes)));
using SignedPairs = std::int16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = std::uint8_t __attribute__((vector_size(kVectorBytes / 4)));
using Halves = std::uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <class To, class From>
OUTRIDER_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector = Floats>
OUTRIDER_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
OUTRIDER_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

OUTRIDER_INLINE Floats splat(float x) { return x - Floats{}; }
OUTRIDER_INLINE Ints splat(std::int32_t x) { return x + Ints{}; }
OUTRIDER_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
OUTRIDER_INLINE Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
OUTRIDER_INLINE int smaller(int a, int b) { return a < b ? a : b; }

#ifdef OUTRIDER_VNNI
inline constexpr int kWholeByteOffset = 128;
#else
inline constexpr int kWholeByteOffset = 0;
#endif
#ifdef OUTRIDER_NEON
inline constexpr bool kIsNeon = true;
#else
inline constexpr bool kIsNeon = false;
#endif
inline constexpr bool kMultipliesWholeBytes = kIsNeon || kWholeByteOffset != 0;

// A group is four bytes.
OUTRIDER_INLINE Ints splat_group(const std::int8_t* bytes, int group) {
  return splat(load<std::int32_t>(bytes + 4L * group));
}

// fused() rounds once. multiply_add() does so only where that is quick.
// add_pair_products() adds the two products of the signed 16-bit halves of each lane.
// add_byte_products() adds the four products of a word of weights, from 0 to 127, with a group of signed bytes. Unless
// kMultipliesWholeBytes, a lane holds two 16-bit sums of two products each, which must not overflow.
// add_whole_byte_products() takes any signed weights plus kWholeByteOffset, and a lane holds one sum.
// load_quads() takes 16 bytes from every `stride` bytes.
// look_up() replaces each byte, which is below 16, by that byte of the table.
// A lane of larger() or smaller() is b's if either is NaN.
#if OUTRIDER_LANES == 16

// The masked forms avoid GCC 12's false warnings about the plain ones, and compile to the same instructions.
inline constexpr __mmask16 kAll = 0xffff;
OUTRIDER_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fused(a, b, c); }
OUTRIDER_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
OUTRIDER_INLINE Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
OUTRIDER_INLINE Floats widen(Halves x) { return _mm512_maskz_cvtph_ps(kAll, as<__m256i>(x)); }
OUTRIDER_INLINE Halves narrow(Floats x) { return as<Halves>(_mm512_maskz_cvtps_ph(kAll, x, 0)); }
OUTRIDER_INLINE Words shift_right(Words x, int bits) {
  return as<Words>(_mm512_maskz_srlv_epi32(kAll, as<__m512i>(x), as<__m512i>(splat(bits))));
}
OUTRIDER_INLINE Words widen_bytes(const void* from) {
  return as<Words>(_mm512_maskz_cvtepu8_epi32(kAll, load<__m128i>(from)));
}
OUTRIDER_INLINE Words look_up(const void* table, Words x) {
  return as<Words>(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(table)), as<__m512i>(x)));
}
OUTRIDER_INLINE Words gather(const std::uint32_t* table, Words index) {
  return as<Words>(_mm512_mask_i32gather_epi32(__m512i{}, kAll, as<__m512i>(index), table, 4));
}
OUTRIDER_INLINE Words load_quads(const std::byte* from, std::ptrdiff_t stride) {
  __m512i quads = _mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(from));
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + stride), 1);
  quads = _mm512_inserti32x4(quads, load<__m128i>(from + 2 * stride), 2);
  return as<Words>(_mm512_inserti32x4(quads, load<__m128i>(from + 3 * stride), 3));
}
#ifdef OUTRIDER_VNNI
inline constexpr const char* kName = "AVX-512 VNNI";
OUTRIDER_INLINE Ints add_pair_products(Ints sum, Words a, Ints b) {
  return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sum), as<__m512i>(a), as<__m512i>(b)));
}
OUTRIDER_INLINE Ints add_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sum), as<__m512i>(a), as<__m512i>(splat_group(b, group))));
}
OUTRIDER_INLINE Ints add_whole_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return add_byte_products(sum, a, b, group);
}
#else
inline constexpr const char* kName = "AVX-512";
OUTRIDER_INLINE Ints add_pair_products(Ints sum, Words a, Ints b) {
  return sum + as<Ints>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
}
OUTRIDER_INLINE Ints add_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return as<Ints>(as<Pairs>(sum) + as<Pairs>(_mm512_maddubs_epi16(as<__m512i>(a), as<__m512i>(splat_group(b, group)))));
}
#endif

#elif OUTRIDER_LANES == 8

inline constexpr const char* kName = "AVX2";
OUTRIDER_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fused(a, b, c); }
OUTRIDER_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
OUTRIDER_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
OUTRIDER_INLINE Floats widen(Halves x) { return _mm256_cvtph_ps(as<__m128i>(x)); }
OUTRIDER_INLINE Halves narrow(Floats x) { return as<Halves>(_mm256_cvtps_ph(x, 0)); }
OUTRIDER_INLINE Words shift_right(Words x, int bits) {
  return as<Words>(_mm256_srlv_epi32(as<__m256i>(x), as<__m256i>(splat(bits))));
}
OUTRIDER_INLINE Words widen_bytes(const void* from) {
  return as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}
OUTRIDER_INLINE Words look_up(const void* table, Words x) {
  return as<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), as<__m256i>(x)));
}
OUTRIDER_INLINE Words gather(const std::uint32_t* table, Words index) {
  return as<Words>(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), as<__m256i>(index), 4));
}
OUTRIDER_INLINE Ints add_pair_products(Ints sum, Words a, Ints b) {
  return sum + as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
}
OUTRIDER_INLINE Ints add_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return as<Ints>(as<Pairs>(sum) + as<Pairs>(_mm256_maddubs_epi16(as<__m256i>(a), as<__m256i>(splat_group(b, group)))));
}
OUTRIDER_INLINE Ints add_whole_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  const __m256i signed_inputs = _mm256_sign_epi8(as<__m256i>(splat_group(b, group)), as<__m256i>(a));
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(as<__m256i>(a)), signed_inputs);
  return add_pair_products(sum, as<Words>(pairs), splat(0x00010001));
}
OUTRIDER_INLINE Words load_quads(const std::byte* from, std::ptrdiff_t stride) {
  return as<Words>(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from)));
}

#else

OUTRIDER_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
OUTRIDER_INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
OUTRIDER_INLINE Words shift_right(Words x, int bits) { return x >> bits; }
OUTRIDER_INLINE Words widen_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), Words); }
OUTRIDER_INLINE Words gather(const std::uint32_t* table, Words index) {
  return Words{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
OUTRIDER_INLINE Words load_quads(const std::byte* from, std::ptrdiff_t /*stride*/) { return load<Words>(from); }
// Products of a byte and 16 bits are exact in FP32, which every vector unit multiplies.
OUTRIDER_INLINE Ints add_pair_products(Ints sum, Words a, Ints b) {
  const Floats low = to_floats(as<Ints>(a << 16) >> 16) * to_floats(as<Ints>(as<Words>(b) << 16) >> 16);
  const Floats high = to_floats(as<Ints>(a) >> 16) * to_floats(b >> 16);
  return sum + to_ints(low + high);
}

#ifdef OUTRIDER_NEON

inline constexpr const char* kName = "NEON";
OUTRIDER_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fused(a, b, c); }
OUTRIDER_INLINE Floats widen(Halves x) { return vcvt_f32_f16(as<float16x4_t>(x)); }
OUTRIDER_INLINE Halves narrow(Floats x) { return as<Halves>(vcvt_f16_f32(x)); }
OUTRIDER_INLINE Words look_up(const void* table, Words x) {
  return as<Words>(vqtbl1q_u8(load<uint8x16_t>(table), as<uint8x16_t>(x)));
}
// Once the loops are unrolled, four groups share one load.
OUTRIDER_INLINE Ints add_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  const int8x16_t four = vld1q_s8(b + group / 4 * 16L);
  if (group % 4 == 0) return vdotq_laneq_s32(sum, as<int8x16_t>(a), four, 0);
  if (group % 4 == 1) return vdotq_laneq_s32(sum, as<int8x16_t>(a), four, 1);
  if (group % 4 == 2) return vdotq_laneq_s32(sum, as<int8x16_t>(a), four, 2);
  return vdotq_laneq_s32(sum, as<int8x16_t>(a), four, 3);
}
OUTRIDER_INLINE Ints add_whole_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return add_byte_products(sum, a, b, group);
}

#else

inline constexpr const char* kName = "portable";
OUTRIDER_INLINE Floats fused(Floats a, Floats b, Floats c) {
  OUTRIDER_UNROLL
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
OUTRIDER_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
OUTRIDER_INLINE Floats widen(Halves x) {
  const Words bits = __builtin_convertvector(x, Words);
  const Words size = bits & 0x7fff;
  const auto subnormal = as<Words>(to_floats(as<Ints>(size)) * 0x1p-24F);
  const Words normal = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
  return as<Floats>((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}
OUTRIDER_INLINE Halves narrow(Floats x) {
  const auto size = as<Words>(smaller(as<Floats>(as<Words>(x) & 0x7fffffff), splat(65536.0F)));
  const Words subnormal = as<Words>(as<Floats>(size) + 0.5F) - as<Words>(splat(0.5F));
  const Words normal = (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  return __builtin_convertvector((size < 113U << 23 ? subnormal : normal) | (as<Words>(x) >> 16 & 0x8000), Halves);
}
inline Words look_up(const void* table, Words x) {
  using AllBytes = std::uint8_t __attribute__((vector_size(kVectorBytes)));
  auto bytes = as<AllBytes>(x);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = static_cast<const std::uint8_t*>(table)[bytes[i]];
  return as<Words>(bytes);
}
OUTRIDER_INLINE Ints add_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  const auto even = [](auto bytes) { return as<Pairs>(as<SignedPairs>(as<Pairs>(bytes) << 8) >> 8); };
  const auto odd = [](auto bytes) { return as<Pairs>(as<SignedPairs>(bytes) >> 8); };
  const Ints inputs = splat_group(b, group);
  return as<Ints>(as<Pairs>(sum) + even(a) * even(inputs) + odd(a) * odd(inputs));
}
OUTRIDER_INLINE Ints add_whole_byte_products(Ints sum, Words a, const std::int8_t* b, int group) {
  return add_pair_products(sum, as<Words>(add_byte_products(Ints{}, a, b, group)), splat(0x00010001));
}

#endif
#endif

// Keeps the compiler from reordering a chain of integer sums into one that needs a register for every term.
OUTRIDER_INLINE Ints settled(Ints sum) {
#if OUTRIDER_LANES > 4
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

OUTRIDER_INLINE Ints lane_numbers() {
  Ints numbers{};
  OUTRIDER_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Lane i takes lane kSource(i).
template <auto kSource, class Vector>
OUTRIDER_INLINE Vector rearrange(Vector x) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, kSource(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
constexpr int partner_lane(int lane) {
  return lane ^ kDistance;
}

// These leave the result in every lane.
template <int kDistance = kLanes / 2, class Vector>
OUTRIDER_INLINE Vector sum_of_lanes(Vector x) {
  x += rearrange<partner_lane<kDistance>>(x);
  if constexpr (kDistance > 1) return sum_of_lanes<kDistance / 2>(x);
  return x;
}

template <int kDistance = kLanes / 2>
OUTRIDER_INLINE Floats largest_lane(Floats x) {
  x = larger(x, rearrange<partner_lane<kDistance>>(x));
  if constexpr (kDistance > 1) return largest_lane<kDistance / 2>(x);
  return x;
}

// Rounds to the nearest whole number, for sizes below 2^22.
OUTRIDER_INLINE Floats rounded(Floats x) { return (x + 0x1.8p23F) - 0x1.8p23F; }

// exp(x) = series * power, computed as in expert_silu().
struct Exponential {
  Floats series;
  Floats power;
};

template <Floats (*kMultiplyAdd)(Floats, Floats, Floats)>
OUTRIDER_INLINE Exponential split_exponential(Floats x) {
  const Floats exponent = smaller(larger(x, splat(-80.0F)), splat(80.0F));
  const Floats whole = rounded(exponent * as<float>(0x3fb8aa3b));
  const Floats rest = kMultiplyAdd(whole, splat(2.12194440e-4F), kMultiplyAdd(whole, splat(-0.693359375F), exponent));
  Floats series = kMultiplyAdd(rest, splat(1.0F / 720), splat(1.0F / 120));
  series = kMultiplyAdd(rest, series, splat(1.0F / 24));
  series = kMultiplyAdd(rest, series, splat(1.0F / 6));
  series = kMultiplyAdd(rest, series, splat(0.5F));
  series = kMultiplyAdd(rest, series, splat(1.0F));
  series = kMultiplyAdd(rest, series, splat(1.0F));
  return {.series = series, .power = as<Floats>((to_ints(whole) + 127) << 23)};
}

// Tiny results become 0, because their products would be subnormal and slow.
OUTRIDER_INLINE Floats exponential(Floats x) {
  const Exponential parts = split_exponential<multiply_add>(x);
  return x > -60.0F ? parts.series * parts.power : Floats{};
}

// x * sigmoid(gate). With x = gate it has the bits of expert_silu().
OUTRIDER_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Exponential parts = split_exponential<fused>(-gate);
  return x / fused(parts.series, parts.power, splat(1.0F));
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
