// tile_product.h with AVX2, on the chunks of ops/tiles/native_chunk.h. A vector holds the bytes of two neighbouring
// lanes of a warp, and is then reduced to one number for each of 8 rows. No load needs to be aligned.
#include "ops/offload/tile_product.h"

#include <immintrin.h>

#include <algorithm>

#include "ops/expert_arithmetic.h"
#include "ops/offload/x86/tile_kernels.h"

#define OUTRIDER_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define OUTRIDER_AVX2_INLINE [[gnu::target("avx2,fma,f16c"), gnu::always_inline]] inline

namespace outrider::ops {
namespace {

using enum WeightType;

// A vector for each of a lane's four words, which usually go by [block][half].
struct Four {
  __m256i words[4];
};

struct Two {
  __m256 values[2];
};

OUTRIDER_AVX2_INLINE __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
OUTRIDER_AVX2_INLINE __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
OUTRIDER_AVX2_INLINE __m256i masked(__m256i x, int byte) { return x & _mm256_set1_epi8(static_cast<char>(byte)); }
OUTRIDER_AVX2_INLINE __m256i widened(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

OUTRIDER_AVX2_INLINE __m256 byte_values(__m256i words, int byte) {
  return _mm256_cvtepi32_ps(_mm256_srli_epi32(words, 8 * byte) & _mm256_set1_epi32(0xff));
}

// Transposes: vector g comes with four words of rows g and g + 4, and vector i leaves with word i of all 8 rows.
OUTRIDER_AVX2_INLINE Four by_word(const Four& rows) {
  const __m256i a = _mm256_unpacklo_epi32(rows.words[0], rows.words[1]);
  const __m256i b = _mm256_unpackhi_epi32(rows.words[0], rows.words[1]);
  const __m256i c = _mm256_unpacklo_epi32(rows.words[2], rows.words[3]);
  const __m256i d = _mm256_unpackhi_epi32(rows.words[2], rows.words[3]);
  return {_mm256_unpacklo_epi64(a, c), _mm256_unpackhi_epi64(a, c), _mm256_unpacklo_epi64(b, d),
          _mm256_unpackhi_epi64(b, d)};
}

// Adds the two 128-bit halves of each vector, and joins the two sums.
OUTRIDER_AVX2_INLINE __m256i fold(__m256i upper, __m256i lower) {
  return _mm256_add_epi32(_mm256_blend_epi32(upper, lower, 0xf0), _mm256_permute2x128_si256(upper, lower, 0x21));
}

// The first or second of two words that each of 8 rows has.
OUTRIDER_AVX2_INLINE __m256i word_of_pairs(const std::byte* from, int word) {
  const __m256 first = _mm256_castsi256_ps(load(from));
  const __m256 second = _mm256_castsi256_ps(load(from + 32));
  const __m256 picked = word == 0 ? _mm256_shuffle_ps(first, second, 0x88) : _mm256_shuffle_ps(first, second, 0xdd);
  return _mm256_permute4x64_epi64(_mm256_castps_si256(picked), 0xd8);
}

// The low and the high FP16 number of each word.
OUTRIDER_AVX2_INLINE Two split_halves(__m256i words) {
  const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(words, _mm256_set_m128i(order, order)), 0xd8);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
}

// The products of lane 4g + 2 * pair and the next, as pairs of 16-bit sums by [lane][block][half].
template <WeightType Type>
OUTRIDER_AVX2_INLINE __m256i nibble_products(const std::byte* chunk, int slab, int g, int pair, __m256i inputs) {
  const int lane = 4 * g + 2 * pair;
  const __m256i nibbles = load(lane_bytes(chunk, slab, lane));
  __m256i low = masked(nibbles, 0x0f);
  __m256i high = masked(_mm256_srli_epi32(nibbles, 4), 0x0f);
  if constexpr (Type == Q5_K) {
    const __m256i words = _mm256_castsi128_si256(load_half(q5_high_bits(chunk, slab, 4 * g)));
    const __m256i own =
        _mm256_permutevar8x32_epi32(words, _mm256_set_m128i(_mm_set1_epi32(2 * pair + 1), _mm_set1_epi32(2 * pair)));
    const __m256i bits = _mm256_srlv_epi32(own, _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6));
    low |= masked(_mm256_slli_epi32(bits, 4), 0x10);
    high |= masked(_mm256_slli_epi32(bits, 3), 0x10);
  } else if constexpr (Type == Q6_K) {
    const __m256i words = _mm256_castsi128_si256(load_half(q6_high_bits(chunk, slab, lane)));
    const __m256i own = _mm256_permutevar8x32_epi32(words, _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
    const __m256i bits = _mm256_srlv_epi32(own, _mm256_setr_epi32(0, 4, 0, 4, 0, 4, 0, 4));
    low |= masked(_mm256_slli_epi32(bits, 4), 0x30);
    high |= masked(_mm256_slli_epi32(bits, 2), 0x30);
  }
  const __m256i first = _mm256_shuffle_epi32(inputs, 0xa0);
  const __m256i second = _mm256_shuffle_epi32(inputs, 0xf5);
  const __m256i products = _mm256_add_epi16(_mm256_maddubs_epi16(low, first), _mm256_maddubs_epi16(high, second));
  if constexpr (Type != Q6_K) return products;
  const __m256i offset = _mm256_set1_epi8(32);
  return _mm256_sub_epi16(products,
                          _mm256_add_epi16(_mm256_maddubs_epi16(offset, first), _mm256_maddubs_epi16(offset, second)));
}

// The same for Q8_0, as whole words.
OUTRIDER_AVX2_INLINE __m256i byte_products(const std::byte* chunk, int slab, int g, int pair, __m256i inputs) {
  __m256i blocks[2];
  OUTRIDER_UNROLL
  for (int block = 0; block < 2; ++block) {
    const __m256i quants = load(lane_bytes(chunk, 2 * slab + block, 4 * g + 2 * pair)) ^ _mm256_set1_epi8(-128);
    const __m256i own = block == 0 ? _mm256_unpacklo_epi64(inputs, inputs) : _mm256_unpackhi_epi64(inputs, inputs);
    blocks[block] = widened(_mm256_maddubs_epi16(_mm256_abs_epi8(quants), _mm256_sign_epi8(own, quants)));
  }
  return _mm256_hadd_epi32(blocks[0], blocks[1]);
}

// The dot products over a block's columns, or for Q6_K over the 16 that have scale `part`.
template <WeightType Type>
OUTRIDER_AVX2_INLINE __m256i lane_dots(const std::byte* chunk, int slab, int g, int part, const HostQuantSlab& in) {
  const __m256i early = load(in.quants.data());
  const __m256i late = load(in.quants.data() + 32);
  if constexpr (Type == Q8_0) {
    return _mm256_add_epi32(byte_products(chunk, slab, g, 0, early), byte_products(chunk, slab, g, 1, late));
  } else if constexpr (Type == Q6_K) {
    return widened(nibble_products<Type>(chunk, slab, g, part, part == 0 ? early : late));
  } else {
    return widened(_mm256_add_epi16(nibble_products<Type>(chunk, slab, g, 0, early),
                                    nibble_products<Type>(chunk, slab, g, 1, late)));
  }
}

template <WeightType Type>
OUTRIDER_AVX2_INLINE Four slab_dots(const std::byte* chunk, int slab, int part, const HostQuantSlab& in) {
  Four rows;
  OUTRIDER_UNROLL
  for (int g = 0; g < 4; ++g) {
    rows.words[g] = fold(lane_dots<Type>(chunk, slab, g, part, in), lane_dots<Type>(chunk, slab, g + 4, part, in));
  }
  return by_word(rows);
}

// The factors of a chunk of Q4_K or Q5_K, for 8 rows.
struct Header {
  Two units;
  Four factors;  // by slab
};

OUTRIDER_AVX2_INLINE Header read_header(const std::byte* from) {
  Four rows;
  OUTRIDER_UNROLL
  for (int g = 0; g < 4; ++g)
    rows.words[g] = _mm256_set_m128i(load_half(from + 16 * (g + 4)), load_half(from + 16 * g));
  const auto [words] = by_word(rows);
  const __m256i last = masked(_mm256_srli_epi32(words[1], 6), 0x03) | masked(_mm256_srli_epi32(words[2], 4), 0x0c) |
                       masked(_mm256_srli_epi32(words[3], 2), 0x30);
  return {split_halves(words[0]), {masked(words[1], 0x3f), masked(words[2], 0x3f), masked(words[3], 0x3f), last}};
}

// Adds one slab to the sums of rows 0 to 7 and 8 to 15.
template <WeightType Type>
OUTRIDER_AVX2_INLINE void add_slab(const std::byte* chunk, int slab, const Header (&headers)[2],
                                   const HostQuantSlab& in, Two& sums) {
  const Four dots = slab_dots<Type>(chunk, slab, 0, in);
  const Four late_dots = Type == Q6_K ? slab_dots<Type>(chunk, slab, 1, in) : dots;
  OUTRIDER_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int block = word / 2;
    const int half = word % 2;
    __m256 term = _mm256_cvtepi32_ps(dots.words[word]);
    if constexpr (Type == Q8_0) {
      const Two scales = split_halves(word_of_pairs(q8_scales(chunk, slab, 0), block));
      term = _mm256_mul_ps(term, scales.values[half]);
    } else if constexpr (Type == Q6_K) {
      const __m256 unit = split_halves(load(q6_factors(chunk, 0))).values[half];
      const __m256i factors = word_of_pairs(q6_scales(chunk, slab, 0), half);
      term = _mm256_mul_ps(term, unit * (byte_values(factors, 2 * block) - 128.0F));
      term = _mm256_fmadd_ps(unit * (byte_values(factors, 2 * block + 1) - 128.0F),
                             _mm256_cvtepi32_ps(late_dots.words[word]), term);
    } else {
      const auto& [units, factors] = headers[half];
      term = _mm256_mul_ps(term, units.values[0] * byte_values(factors.words[slab], 2 * block));
      term = _mm256_fmadd_ps(units.values[1] * byte_values(factors.words[slab], 2 * block + 1),
                             _mm256_set1_ps(in.blocks[block].sum), term);
    }
    sums.values[half] = _mm256_fmadd_ps(term, _mm256_set1_ps(in.blocks[block].scale), sums.values[half]);
  }
}

template <WeightType Type>
OUTRIDER_AVX2 void multiply(const Tiles& weights, const std::byte* tile, const HostQuantSlab* row, int partial_sums,
                            float* out, Prefetcher& ahead) {
  constexpr int kSlabs = chunk_columns(Type) / kSlab;
  Two sums[kExpertSplits] = {};
  for (int index = 0; index < weights.chunks; ++index) {
    const std::byte* chunk = tile + index * chunk_bytes(Type);
    Header headers[2];
    if constexpr (Type == Q4_K || Type == Q5_K) {
      headers[0] = read_header(k_header(chunk, 0));
      headers[1] = read_header(k_header(chunk, 8));
    }
    Two& own = sums[index * chunk_columns(Type) / kExpertSplitColumns & (partial_sums - 1)];
    for (int slab = 0; slab < kSlabs; ++slab) {
      ahead.advance();
      add_slab<Type>(chunk, slab, headers, *row++, own);
    }
  }
  for (int half = 0; half < 2; ++half) {
    for (int i = 1; i < partial_sums; ++i) sums[0].values[half] += sums[i].values[half];
    _mm256_storeu_ps(out + 8 * half, sums[0].values[half]);
  }
}

}  // namespace

bool cpu_multiplies(const Matrix& matrix) {
  const bool known = matrix.type == Q8_0 || matrix.type == Q4_K || matrix.type == Q5_K || matrix.type == Q6_K;
  return known && matrix.columns % kLargestChunk == 0 && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma");
}

OUTRIDER_AVX2 RoundedBlock round_block(const float* values) {
  __m256 most = _mm256_setzero_ps();
  for (int i = 0; i < kInputBlock; i += 8) {
    most = _mm256_max_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0F), _mm256_loadu_ps(values + i)), most);
  }
  most = _mm256_max_ps(most, _mm256_permute2f128_ps(most, most, 1));
  most = _mm256_max_ps(most, _mm256_permute_ps(most, 0x4e));
  const float largest = _mm256_max_ps(most, _mm256_permute_ps(most, 0xb1))[0];
  Four quants;
  OUTRIDER_UNROLL
  for (int t = 0; t < 4; ++t)
    quants.words[t] = _mm256_cvtps_epi32(_mm256_loadu_ps(values + 8 * t) * (127.0F / std::max(largest, 1e-30F)));
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(quants.words[0], quants.words[1]),
                                           _mm256_packs_epi32(quants.words[2], quants.words[3]));
  const __m128i early = _mm256_castsi256_si128(bytes);
  const __m128i late = _mm256_extracti128_si256(bytes, 1);
  RoundedBlock block;
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(block.quants.data()),
                      _mm256_set_m128i(_mm_unpackhi_epi8(early, late), _mm_unpacklo_epi8(early, late)));
  const __m256i sums = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
  block.factors = {input_scale(largest),
                   static_cast<float>(sums[0] + sums[1] + sums[2] + sums[3] - 128L * kInputBlock)};
  return block;
}

TileProduct avx2_tile_product(WeightType type) {
  return type == Q4_K ? multiply<Q4_K> : type == Q5_K ? multiply<Q5_K> : type == Q6_K ? multiply<Q6_K> : multiply<Q8_0>;
}

TileProduct tile_product(WeightType type) {
  return has_avx512_tile_products() ? avx512_tile_product(type) : avx2_tile_product(type);
}

}  // namespace outrider::ops
