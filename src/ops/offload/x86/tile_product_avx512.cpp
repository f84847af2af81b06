// tile_product.h with AVX-512 VNNI, on the chunks of ops/tiles/native_chunk.h. A vector holds the bytes of two lanes
// each of two neighbouring g, and is then reduced to one number for each of the tile's rows. It gains over AVX2 only
// where a prediction has put the weights in the CPU's cache.
#include <immintrin.h>

#include "ops/expert_arithmetic.h"
#include "ops/offload/x86/tile_kernels.h"

// GCC 12 takes the undefined operands in its own intrinsics for mistakes.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#define OUTRIDER_AVX512 [[gnu::target("avx512f,avx512bw,avx512vnni")]]
#define OUTRIDER_AVX512_INLINE [[gnu::target("avx512f,avx512bw,avx512vnni"), gnu::always_inline]] inline

namespace outrider::ops {
namespace {

using enum WeightType;

struct Two {
  __m512i words[2];
};

struct Four {
  __m512i words[4];
};

OUTRIDER_AVX512_INLINE __m512i load(const void* from) { return _mm512_loadu_si512(from); }
OUTRIDER_AVX512_INLINE __m256i load_half(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
OUTRIDER_AVX512_INLINE __m512i masked(__m512i x, int byte) { return x & _mm512_set1_epi8(static_cast<char>(byte)); }

// The vector whose word i is word_of(i).
template <auto WordOf>
OUTRIDER_AVX512_INLINE __m512i constant() {
  alignas(64) static constexpr auto kWords = [] {
    std::array<int, kTileRows> words{};
    for (int i = 0; i < kTileRows; ++i) words[i] = WordOf(i);
    return words;
  }();
  return load(kWords.data());
}

OUTRIDER_AVX512_INLINE __m512i plus(__m512i words, int number) {
  return _mm512_add_epi32(words, _mm512_set1_epi32(number));
}

OUTRIDER_AVX512_INLINE __m512 byte_values(__m512i words, int byte) {
  constexpr int kZeros = -256;  // a byte with its top bit set picks nothing
  return _mm512_cvtepi32_ps(
      _mm512_shuffle_epi8(words, plus(constant<[](int i) { return kZeros + i % 4 * 4; }>(), byte)));
}

// The low or high FP16 number of each word.
OUTRIDER_AVX512_INLINE __m512 half_values(__m512i words, int half) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(half == 0 ? words : _mm512_srli_epi32(words, 16)));
}

// The permutation from [g][half] to the order of the rows.
OUTRIDER_AVX512_INLINE __m512i rows_from_pairs() {
  return constant<[](int row) { return row % 8 * 2 + row / 8; }>();
}

// The bytes of t = 2 * part and the next, for g = 2 * pair and the next.
OUTRIDER_AVX512_INLINE __m512i load_shares(const std::byte* chunk, int run, int pair, int part) {
  const __m512i first = _mm512_castsi256_si512(load_half(lane_bytes(chunk, run, 8 * pair + 2 * part)));
  return _mm512_inserti64x4(first, load_half(lane_bytes(chunk, run, 8 * pair + 2 * part + 4)), 1);
}

// Adds up the lanes of each g. The result has g 0 to 3, and 4 to 7.
OUTRIDER_AVX512_INLINE Two fold(const Four& pairs) {
  Two sums;
  OUTRIDER_UNROLL
  for (int i = 0; i < 2; ++i) {
    const __m512i first = pairs.words[2 * i];
    const __m512i second = pairs.words[2 * i + 1];
    sums.words[i] =
        _mm512_add_epi32(_mm512_shuffle_i32x4(first, second, 0x88), _mm512_shuffle_i32x4(first, second, 0xdd));
  }
  return sums;
}

// Picks one block's sums out of [g][block][half], in the order of the rows.
OUTRIDER_AVX512_INLINE __m512 block_dots(const Two& sums, int block) {
  const __m512i order = plus(constant<[](int row) { return row % 8 * 4 + row / 8; }>(), 2 * block);
  return _mm512_cvtepi32_ps(_mm512_permutex2var_epi32(sums.words[0], order, sums.words[1]));
}

// The quants under the low and the high nibbles of load_shares().
template <WeightType Type>
OUTRIDER_AVX512_INLINE Two quants(const std::byte* chunk, int slab, int pair, int part) {
  const __m512i nibbles = load_shares(chunk, slab, pair, part);
  Two quants{masked(nibbles, 0x0f), masked(_mm512_srli_epi32(nibbles, 4), 0x0f)};
  if constexpr (Type == Q5_K) {
    const __m512i lanes = plus(constant<[](int i) { return i / 8 * 4 + i / 4 % 2; }>(), pair % 2 * 8 + 2 * part);
    const __m512i own = _mm512_permutexvar_epi32(lanes, load(q5_high_bits(chunk, slab, pair / 2 * 16)));
    const __m512i rotations = constant<[](int i) { return 36 - i % 4 * 2; }>();
    quants.words[0] |= masked(_mm512_rolv_epi32(own, rotations), 0x10);
    quants.words[1] |= masked(_mm512_rolv_epi32(own, plus(rotations, -1)), 0x10);
  } else if constexpr (Type == Q6_K) {
    const __m512i blocks = plus(constant<[](int i) { return i / 8 * 8 + i / 2 % 4; }>(), 4 * part);
    const __m512i own = _mm512_permutexvar_epi32(blocks, load(q6_high_bits(chunk, slab, pair * 8)));
    const __m512i rotations = constant<[](int i) { return 36 - i % 2 * 4; }>();
    quants.words[0] |= masked(_mm512_rolv_epi32(own, rotations), 0x30);
    quants.words[1] |= masked(_mm512_rolv_epi32(own, plus(rotations, -2)), 0x30);
  }
  return quants;
}

OUTRIDER_AVX512_INLINE __m512i add_products(__m512i sums, const Two& quants, const Two& inputs) {
  return _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sums, quants.words[0], inputs.words[0]), quants.words[1],
                             inputs.words[1]);
}

OUTRIDER_AVX512_INLINE __m512i load_inputs(const HostQuantSlab& in, int part) {
  return _mm512_broadcast_i64x4(load_half(&in.quants[32 * part]));
}

// The dot products over parts `First` to `Last` of each block, where a part is 16 columns.
template <WeightType Type, int First, int Last>
OUTRIDER_AVX512_INLINE Two nibble_sums(const std::byte* chunk, int slab, const HostQuantSlab& in) {
  Four pairs{};
  OUTRIDER_UNROLL
  for (int part = First; part <= Last; ++part) {
    const __m512i both = load_inputs(in, part);
    const Two inputs{_mm512_shuffle_epi32(both, _MM_PERM_CCAA), _mm512_shuffle_epi32(both, _MM_PERM_DDBB)};
    const __m512i offsets = _mm512_set1_epi8(32);
    const __m512i zero = _mm512_setzero_si512();
    OUTRIDER_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      __m512i& sums = pairs.words[pair];
      if constexpr (Type == Q6_K) sums = _mm512_sub_epi32(zero, add_products(zero, {offsets, offsets}, inputs));
      sums = add_products(sums, quants<Type>(chunk, slab, pair, part), inputs);
    }
  }
  return fold(pairs);
}

OUTRIDER_AVX512_INLINE __m512 byte_dots(const std::byte* chunk, int slab, int block, const HostQuantSlab& in) {
  Four pairs{};
  OUTRIDER_UNROLL
  for (int part = 0; part < 2; ++part) {
    const __m512i both = load_inputs(in, part);
    const __m512i inputs = block == 0 ? _mm512_unpacklo_epi64(both, both) : _mm512_unpackhi_epi64(both, both);
    OUTRIDER_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const __m512i shares = load_shares(chunk, 2 * slab + block, pair, part);
      pairs.words[pair] = _mm512_dpbusd_epi32(pairs.words[pair], shares, inputs);
    }
  }
  const auto [sums] = fold(pairs);
  const __m512i order = constant<[](int row) { return row % 8 * 4 + row / 8 * 2; }>();
  const __m512i dots = _mm512_add_epi32(_mm512_permutex2var_epi32(sums[0], order, sums[1]),
                                        _mm512_permutex2var_epi32(sums[0], plus(order, 1), sums[1]));
  return _mm512_cvtepi32_ps(dots) - _mm512_set1_ps(128 * in.blocks[block].sum);  // whole numbers below 2^24
}

// What all slabs of a chunk share.
struct Header {
  __m512 units[2];
  Four factors;  // by slab
};

template <WeightType Type>
OUTRIDER_AVX512_INLINE Header read_header(const std::byte* chunk) {
  Header header{};
  if constexpr (Type == Q6_K) {
    header.units[0] = _mm512_permutexvar_ps(rows_from_pairs(), _mm512_cvtph_ps(load_half(q6_factors(chunk, 0))));
  } else if constexpr (Type != Q8_0) {
    const std::byte* rows = k_header(chunk, 0);
    __m512i words[4];
    OUTRIDER_UNROLL
    for (int i = 0; i < 2; ++i) {
      const __m512i order = plus(constant<[](int j) { return j % 8 * 4 + j / 8; }>(), 2 * i);
      const __m512i upper = _mm512_permutex2var_epi32(load(rows), order, load(rows + 64));
      const __m512i lower = _mm512_permutex2var_epi32(load(rows + 128), order, load(rows + 192));
      words[2 * i] = _mm512_shuffle_i32x4(upper, lower, 0x44);
      words[2 * i + 1] = _mm512_shuffle_i32x4(upper, lower, 0xee);
    }
    const __m512i last = masked(_mm512_srli_epi32(words[1], 6), 0x03) | masked(_mm512_srli_epi32(words[2], 4), 0x0c) |
                         masked(_mm512_srli_epi32(words[3], 2), 0x30);
    header = {{half_values(words[0], 0), half_values(words[0], 1)},
              {masked(words[1], 0x3f), masked(words[2], 0x3f), masked(words[3], 0x3f), last}};
  }
  return header;
}

template <WeightType Type>
OUTRIDER_AVX512_INLINE __m512 add_slab(const std::byte* chunk, int slab, const Header& header, const HostQuantSlab& in,
                                       __m512 sums) {
  Two dots{};
  Two late_dots{};
  if constexpr (Type != Q8_0) dots = nibble_sums<Type, 0, Type == Q6_K ? 0 : 1>(chunk, slab, in);
  if constexpr (Type == Q6_K) late_dots = nibble_sums<Type, 1, 1>(chunk, slab, in);
  OUTRIDER_UNROLL
  for (int block = 0; block < 2; ++block) {
    __m512 term;
    if constexpr (Type == Q8_0) {
      const __m512i order = plus(constant<[](int row) { return row % 8 * 2; }>(), block);
      const __m512i pairs = _mm512_permutexvar_epi32(order, load(q8_scales(chunk, slab, 0)));
      const __m512i own = _mm512_srlv_epi32(pairs, constant<[](int row) { return row / 8 * 16; }>());
      term = byte_dots(chunk, slab, block, in) * half_values(own, 0);
    } else if constexpr (Type == Q6_K) {
      const __m512i factors = _mm512_permutexvar_epi32(rows_from_pairs(), load(q6_scales(chunk, slab, 0)));
      term = block_dots(dots, block) * (header.units[0] * (byte_values(factors, 2 * block) - 128.0F));
      term = _mm512_fmadd_ps(header.units[0] * (byte_values(factors, 2 * block + 1) - 128.0F),
                             block_dots(late_dots, block), term);
    } else {
      const __m512i factors = header.factors.words[slab];
      term = block_dots(dots, block) * (header.units[0] * byte_values(factors, 2 * block));
      term = _mm512_fmadd_ps(header.units[1] * byte_values(factors, 2 * block + 1),
                             _mm512_set1_ps(in.blocks[block].sum), term);
    }
    sums = _mm512_fmadd_ps(term, _mm512_set1_ps(in.blocks[block].scale), sums);
  }
  return sums;
}

template <WeightType Type>
OUTRIDER_AVX512 void multiply(const Tiles& weights, const std::byte* tile, const HostQuantSlab* row, int partial_sums,
                              float* out, Prefetcher& ahead) {
  constexpr int kSlabs = chunk_columns(Type) / kSlab;
  __m512 sums[kExpertSplits] = {};
  for (int index = 0; index < weights.chunks; ++index) {
    const std::byte* chunk = tile + index * chunk_bytes(Type);
    const Header header = read_header<Type>(chunk);
    __m512& own = sums[index * chunk_columns(Type) / kExpertSplitColumns & (partial_sums - 1)];
    __m512 sum = own;
    OUTRIDER_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      ahead.advance();
      sum = add_slab<Type>(chunk, slab, header, *row++, sum);
    }
    own = sum;
  }
  for (int i = 1; i < partial_sums; ++i) sums[0] += sums[i];
  _mm512_storeu_ps(out, sums[0]);
}

}  // namespace

bool has_avx512_tile_products() { return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"); }

TileProduct avx512_tile_product(WeightType type) {
  return type == Q4_K ? multiply<Q4_K> : type == Q5_K ? multiply<Q5_K> : type == Q6_K ? multiply<Q6_K> : multiply<Q8_0>;
}

}  // namespace outrider::ops
