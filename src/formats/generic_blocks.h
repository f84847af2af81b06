// The generic codecs: each type's bit layout, written once for the plain decoder, the CPU and the GPU.
//
// A type's stored block (ggml's block or super-block) holds one or more blocks of 32 columns. A block is four octets of
// 8 columns, and has kParts scales. A code is a column's stored bits, and its quant is the integer that they stand for.
// A weight is scale * quant + negated minimum.
//
// A Format is a struct in generic::All with the constants of Basics, quant(code), codes(reader, block, octet),
// scale(reader, block, part) and, if kHasMinimum, negated_minimum() likewise. `block` counts within the stored block.
//
// The functions take a reader of one stored block, of one row or of a vector of rows. A reader has
//   word(at), pair(at), byte(at)  the 32, 16 or 8 bits at an offset, which must be one of the type's Units
//   half(at)                      a pair as an FP16 number
//   number(w), from_bits(w)       a word as a signed integer's value, and as the bits of a float
//   grid(w)                       the entry of kCodeBooks
//   Tables                        if it has quicker forms of sign_codes() and two_points()
#pragma once

#include <cstdint>

#include "formats/grid_points.h"
#include "formats/weight_type.h"

#ifdef __CUDACC__
#define OUTRIDER_UNPACK __host__ __device__ __forceinline__
#else
#define OUTRIDER_UNPACK [[gnu::always_inline]] inline
#endif

namespace outrider {

inline constexpr int kGenericBlock = 32;
inline constexpr int kOctets = 4;
inline constexpr std::uint32_t kEachByte = 0x01010101;

// The pieces in which a device may interleave the rows of a stored block: words between the two offsets, and pairs
// elsewhere, after one byte if the words begin at an odd offset.
struct Units {
  int words_begin;
  int words_end;

  [[nodiscard]] constexpr int size_at(int at) const {
    if (at >= words_begin && at < words_end) return 4;
    return at == 0 && words_begin % 2 == 1 ? 1 : 2;
  }
};

// An octet's codes, one in each byte: columns 0 to 3, and 4 to 7.
template <class Word>
struct Codes {
  Word low;
  Word high;
};

template <class Reader>
using CodesOf = Codes<typename Reader::Word>;

// The grid points with column i in byte i % 4, the later four in the upper nibbles.
struct CodeBooks {
  static constexpr int kIq2Xxs = 0;
  static constexpr int kIq2Xs = 256;
  static constexpr int kIq2S = 768;
  static constexpr int kIq3Xxs = 1792;
  static constexpr int kIq3S = 2048;
  static constexpr int kIq1 = 2560;
  static constexpr int kSize = sizeof kGridPoints / sizeof kGridPoints[0];
  std::uint32_t points[kSize];
};

inline constexpr CodeBooks kCodeBooks = [] {
  CodeBooks grid{};
  for (int i = 0; i < CodeBooks::kSize; ++i) {
    const int bits = i < CodeBooks::kIq3Xxs || i >= CodeBooks::kIq1 ? 2 : 4;
    for (int column = 0; column < 16 / bits; ++column) {
      grid.points[i] |= (kGridPoints[i] >> (bits * column) & ((1U << bits) - 1)) << (column % 4 * 8 + column / 4 * 4);
    }
  }
  return grid;
}();

namespace generic {

// Reads entry `block` of an array of `bits`-bit entries at `at`. The later entries of its word are left above it.
OUTRIDER_UNPACK auto entry(const auto& r, int at, int block, int bits) {
  return r.word(at + (block * bits >> 5) * 4) >> (block * bits & 31);
}

// Bit i of four goes to the bottom of byte i.
OUTRIDER_UNPACK constexpr auto spread(auto bits) { return (bits & 15) * 0x00204081 & kEachByte; }

template <class Reader>
OUTRIDER_UNPACK CodesOf<Reader> fields(const Reader& r, int at, int shift, std::uint32_t mask) {
  return {r.word(at) >> shift & mask * kEachByte, r.word(at + 4) >> shift & mask * kEachByte};
}

// Half of the E8M0 number, which is 2^(exponent - 128).
OUTRIDER_UNPACK auto half_power(const auto& r, auto exponent) {
  return r.from_bits(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

template <WeightType Type, int WordsBegin, int WordsEnd = block_size(Type).bytes>
struct Basics {
  static constexpr WeightType kType = Type;
  static constexpr Units kUnits{WordsBegin, WordsEnd};
  static constexpr int kParts = 1;
  static constexpr bool kHasMinimum = false;
  static constexpr int kCodeBits = 4;  // or 5; or 8 for E4M3 numbers, which have no quants
  // Where the body begins: a tail of the stored block that is nothing but 4 or 8 bits for each column.
  static constexpr int kBody = block_size(Type).bytes;
  // A type whose body holds only a part of each code adds the rest here.
  OUTRIDER_UNPACK static auto completed(auto codes, const auto& /*r*/, int /*octet*/) { return codes; }
};

template <int Zero>
struct Linear {
  static constexpr int quant(int code) { return code - Zero; }
};

// Bit 3 of a code is the sign, and the rest picks a byte.
template <std::uint64_t Magnitudes>
struct Signed {
  static constexpr int quant(int code) {
    return static_cast<int>(Magnitudes >> (code % 8 * 8) & 255) * (code < 8 ? 1 : -1);
  }
};

using DoubledE2m1 = Signed<0x0c08060403020100>;
using Iq2Quants = Signed<0x2b1908>;

struct Iq4Quants {
  static constexpr int quant(int code) {
    constexpr int kQuants[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return kQuants[code];
  }
};

// From `Body` on, each block has 16 bytes, of which byte j holds columns j and j + 16.
template <WeightType Type, int WordsBegin, int Body>
struct Nibbles : Basics<Type, WordsBegin> {
  static constexpr int kBody = Body;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    return fields(r, Body + 16 * block + 8 * (octet & 1), 4 * (octet >> 1), 15);
  }
};

// An FP16 scale, perhaps an FP16 offset, perhaps a word of fifth bits, and the nibbles.
template <WeightType Type, int Bits, bool HasMinimum, int Factors = HasMinimum ? 4 : 2>
struct Plain : Nibbles<Type, Factors, Factors + 4 * (Bits - 4)> {
  static constexpr int kCodeBits = Bits;
  static constexpr bool kHasMinimum = HasMinimum;
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> completed(CodesOf<Reader> codes, [[maybe_unused]] const Reader& r,
                                                   [[maybe_unused]] int octet) {
    if constexpr (Bits == 5) {
      const auto bits = r.word(Factors) >> (8 * octet);
      return {codes.low | spread(bits) << 4, codes.high | spread(bits >> 4) << 4};
    } else {
      return codes;
    }
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) { return r.half(0); }
  OUTRIDER_UNPACK static auto negated_minimum(const auto& r, int /*block*/, int /*part*/) { return r.half(2); }
};

struct Q40 : Plain<WeightType::Q4_0, 4, false>, Linear<8> {};
struct Q41 : Plain<WeightType::Q4_1, 4, true>, Linear<0> {};
struct Q50 : Plain<WeightType::Q5_0, 5, false>, Linear<16> {};
struct Q51 : Plain<WeightType::Q5_1, 5, true>, Linear<0> {};
struct Iq4Nl : Plain<WeightType::IQ4_NL, 4, false>, Iq4Quants {};

struct Iq4Xs : Nibbles<WeightType::IQ4_XS, 4, 8>, Iq4Quants {
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int /*part*/) {
    return r.half(0) * r.number(((entry(r, 4, block, 4) & 15) | (r.pair(2) >> (2 * block) & 3) << 4) - 32);
  }
};

struct Mxfp4 : Nibbles<WeightType::MXFP4, 1, 1>, DoubledE2m1 {
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) { return half_power(r, r.byte(0)); }
};

// Four blocks share 32 bytes.
OUTRIDER_UNPACK auto two_bit_codes(const auto& r, int at, int block, int octet) {
  return fields(r, at + 32 * (block >> 2) + 8 * octet, 2 * (block & 3), 3);
}

struct Q2K : Basics<WeightType::Q2_K, 0, 80>, Linear<0> {
  static constexpr int kParts = 2;
  static constexpr bool kHasMinimum = true;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) { return two_bit_codes(r, 16, block, octet); }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    return r.half(80) * r.number(entry(r, 0, block, 16) >> (8 * part) & 15);
  }
  OUTRIDER_UNPACK static auto negated_minimum(const auto& r, int block, int part) {
    return -(r.half(82) * r.number(entry(r, 0, block, 16) >> (8 * part + 4) & 15));
  }
};

struct Q3K : Basics<WeightType::Q3_K, 0, 108>, Linear<4> {
  static constexpr int kParts = 2;
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    const auto two = two_bit_codes(r, 32, block, octet);
    const auto third = fields(r, 8 * octet, block, 1);
    return {two.low | third.low << 2, two.high | third.high << 2};
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    const auto low = entry(r, 96, block & 3, 16) >> (8 * part + (block & 4)) & 15;
    const auto high = entry(r, 104, block & 1, 16) >> (8 * part + (block & 6)) & 3;
    return r.half(108) * r.number((low | high << 4) - 32);
  }
};

// The grid types take magnitudes from a code book, and add a sign for each column.

// The sign bits of an octet's codes. Where only seven are stored, the last makes the number of negative columns even.
template <int kStored, class Word>
OUTRIDER_UNPACK constexpr Codes<Word> sign_codes(Word signs) {
  const Word low = spread(signs);
  const Word high = spread(signs >> 4 & (kStored == 8 ? 15 : 7));
  const Word last = kStored == 8 ? Word{} : (low + high) * kEachByte & 0x01000000;
  return {low << 3, (high | last) << 3};
}

template <int kStored, class Reader>
OUTRIDER_UNPACK CodesOf<Reader> with_signs(const Reader& /*r*/, CodesOf<Reader> magnitudes,
                                           typename Reader::Word signs) {
  CodesOf<Reader> bits{};
  if constexpr (requires { typename Reader::Tables; }) {
    bits = Reader::Tables::template sign_codes<kStored>(signs);
  } else {
    bits = sign_codes<kStored>(signs);
  }
  return {magnitudes.low | bits.low, magnitudes.high | bits.high};
}

template <class Word>
OUTRIDER_UNPACK Codes<Word> split(Word nibbles) {
  return {nibbles & 15 * kEachByte, nibbles >> 4 & 15 * kEachByte};
}

OUTRIDER_UNPACK auto odd_scale(const auto& r, auto four_bits, float unit) {
  return r.half(0) * unit * r.number((four_bits & 15) * 2 + 1);
}

// Each block has 16 bits for each octet.
OUTRIDER_UNPACK auto octet_pair(const auto& r, int block, int octet) { return entry(r, 2 + 8 * block, octet, 16); }

// An octet's two points, of a code book with four columns in each. Bit i of `ninths` tops the block's i-th index.
template <int kBook, int kPoints, class Reader>
OUTRIDER_UNPACK CodesOf<Reader> two_points(const Reader& r, int block, int octet, typename Reader::Word ninths) {
  if constexpr (requires { typename Reader::Tables; }) {
    const int first = octet / 2 * 4;
    return Reader::Tables::template two_points<kBook, kPoints>(r.word(2 + 8 * block + first), ninths >> first,
                                                               octet % 2);
  } else {
    const auto points = octet_pair(r, block, octet);
    const auto ninth = ninths >> (2 * octet);
    return {r.grid(((points & 255) | (ninth & 1) << 8) + kBook),
            r.grid(((points >> 8 & 255) | (ninth & 2) << 7) + kBook)};
  }
}

struct Iq2Xxs : Basics<WeightType::IQ2_XXS, 2>, Iq2Quants {
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    const auto point = r.word(2 + 8 * block) >> (8 * octet) & 255;
    return with_signs<7>(r, split(r.grid(point + CodeBooks::kIq2Xxs)), r.word(6 + 8 * block) >> (7 * octet));
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int /*part*/) {
    return odd_scale(r, r.word(6 + 8 * block) >> 28, 0.125F);
  }
};

struct Iq2Xs : Basics<WeightType::IQ2_XS, 2>, Iq2Quants {
  static constexpr int kParts = 2;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    const auto both = octet_pair(r, block, octet);
    return with_signs<7>(r, split(r.grid((both & 511) + CodeBooks::kIq2Xs)), both >> 9);
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    return odd_scale(r, entry(r, 66, block, 8) >> (4 * part), 0.125F);
  }
};

struct Iq2S : Basics<WeightType::IQ2_S, 2>, Iq2Quants {
  static constexpr int kParts = 2;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    const auto point = (r.word(2 + 4 * block) >> (8 * octet) & 255) | (entry(r, 66, block, 8) >> (2 * octet) & 3) << 8;
    return with_signs<8>(r, split(r.grid(point + CodeBooks::kIq2S)), r.word(34 + 4 * block) >> (8 * octet));
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    return odd_scale(r, entry(r, 74, block, 8) >> (4 * part), 0.125F);
  }
};

struct Iq3Xxs : Basics<WeightType::IQ3_XXS, 2>, Signed<0x3e342c241c140c04> {
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    return with_signs<7>(r, two_points<CodeBooks::kIq3Xxs, 256>(r, block, octet, typename Reader::Word{}),
                         r.word(66 + 4 * block) >> (7 * octet));
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int /*part*/) {
    return odd_scale(r, r.word(66 + 4 * block) >> 28, 0.25F);
  }
};

struct Iq3S : Basics<WeightType::IQ3_S, 2>, Signed<0x0f0d0b0907050301> {
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    return with_signs<8>(r, two_points<CodeBooks::kIq3S, 512>(r, block, octet, entry(r, 66, block, 8)),
                         r.word(74 + 4 * block) >> (8 * octet));
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int /*part*/) {
    return odd_scale(r, entry(r, 106, block, 4), 1.0F);
  }
};

// An IQ1 weight is a grid value of -1, 0 or 1, plus or minus 1/8. Its quant counts in eighths, and the scale to match.
struct Iq1Quants : Linear<9> {
  template <class Word>
  OUTRIDER_UNPACK static Codes<Word> eighths(Word point, Word is_minus) {
    const Word shift = (~is_minus & 1) * (2 * kEachByte);
    return {(point & 3 * kEachByte) << 3 | shift, (point >> 1 & 24 * kEachByte) | shift};
  }
};

struct Iq1S : Basics<WeightType::IQ1_S, 2>, Iq1Quants {
  static constexpr int kCodeBits = 5;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    const auto high = entry(r, 34, block, 16);
    const auto point = (r.word(2 + 4 * block) >> (8 * octet) & 255) | (high >> (3 * octet) & 7) << 8;
    return eighths(r.grid(point + CodeBooks::kIq1), high >> 15);
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int /*part*/) {
    return odd_scale(r, entry(r, 34, block, 16) >> 12 & 7, 0.125F);
  }
};

struct Iq1M : Basics<WeightType::IQ1_M, 0>, Iq1Quants {
  static constexpr int kParts = 2;
  static constexpr int kCodeBits = 5;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    const auto high = entry(r, 32, block, 16) >> (4 * octet);
    const auto point = (r.word(4 * block) >> (8 * octet) & 255) | (high & 7) << 8;
    return eighths(r.grid(point + CodeBooks::kIq1), high >> 3);
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    // The FP16 factor is spread over the top nibbles of four pairs. In FP32's place its bits are worth 2^-112 of it.
    const auto low = r.word(48);
    const auto high = r.word(52);
    const auto factor = (low << 1 & 0x1e000) | (low >> 11 & 0x1e0000) | (high << 9 & 0x1e00000) |
                        (high >> 3 & 0xe000000) | (high >> 31 << 31);
    const auto three_bits = entry(r, 48, block >> 1, 16) >> (6 * (block & 1) + 3 * part) & 7;
    return r.from_bits(factor) * 0x1p109F * r.number(three_bits * 2 + 1);
  }
};

// The types of one or two bits: a code is its quant plus 1, and the stored block has one FP16 scale.
template <WeightType Type, int ScaleAt>
struct OneScale : Basics<Type, ScaleAt == 0 ? 2 : 0, ScaleAt == 0 ? block_size(Type).bytes : ScaleAt>, Linear<1> {
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) { return r.half(ScaleAt); }
};

struct Q10 : OneScale<WeightType::Q1_0, 0> {
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    const auto signs = r.word(2 + 4 * block) >> (8 * octet);
    return {spread(signs) << 1, spread(signs >> 4) << 1};
  }
};

struct Q20 : OneScale<WeightType::Q2_0, 0> {
  // The four fields of a byte go to the bottoms of four bytes.
  OUTRIDER_UNPACK static auto spread_byte(auto byte) {
    const auto twice = byte | byte << 12;
    return (twice | twice << 6) & 3 * kEachByte;
  }
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    const auto both = octet_pair(r, block, octet);
    return {spread_byte(both & 255), spread_byte(both >> 8 & 255)};
  }
};

struct Tq20 : OneScale<WeightType::TQ2_0, 64> {
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) { return two_bit_codes(r, 0, block, octet); }
};

// A byte is a fraction of 256 whose digits in base 3 are codes. The columns take all first digits of the first 32
// bytes, then all their second digits and so on, then likewise five digits of the next 16 bytes and four of the last 4.
struct Tq10 : OneScale<WeightType::TQ1_0, 52> {
  OUTRIDER_UNPACK static auto digits(auto bytes, int place) {
    constexpr std::uint32_t kEven = 0x00ff00ff;
    const auto power = static_cast<std::uint32_t>(0x511b090301ULL >> (8 * place) & 255);
    const auto even = ((bytes & kEven) * power & kEven) * 3;
    const auto odd = ((bytes >> 8 & kEven) * power & kEven) * 3;
    return (even >> 8 & kEven) | (odd & ~kEven);
  }
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    const int later = kOctets * block + octet - 20;
    const int last = later >= 10 ? 1 : 0;
    const int at = later < 0 ? 8 * octet : (last != 0 ? 48 : 32 + 8 * (octet & 1));
    const int place = later < 0 ? block : (last != 0 ? 2 * (octet & 1) : later >> 1);
    return {digits(r.word(at), place), digits(r.word(at + 4 - 4 * last), place + last)};
  }
};

// The types with external scales. Files have no blocks of these, so scaled_rows.cpp assembles them.

// An FP32 factor, 8 E4M3 scales without signs, then a word for each octet, in the order that split() reads. All blocks
// of a matrix have the same factor.
struct Nvfp4 : Basics<WeightType::NVFP4, 0>, DoubledE2m1 {
  static constexpr int kParts = 2;
  static constexpr int kScales = 4;
  static constexpr int kBody = 12;
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    return split(r.word(kBody + 16 * block + 4 * octet));
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int block, int part) {
    // In FP32's place, the bits of an E4M3 number are worth 2^-120 of it.
    const auto halved = r.from_bits((entry(r, kScales, block, 16) >> (8 * part) & 127) << 20) * 0x1p119F;
    return halved * r.from_bits(r.word(0));
  }
};

// A group of 4-bit integers, whose weights are scale * (nibble - zero point). Three bytes hold the upper 19 bits of the
// scale as FP32, which are all that an FP16 or a BF16 number has, above the zero point. The nibbles lie as in Nvfp4.
template <WeightType Type>
struct Int4 : Basics<Type, 3>, Linear<16> {
  static constexpr int kCodeBits = 5;
  static constexpr int kBody = 3;
  OUTRIDER_UNPACK static auto zero_point(const auto& r) { return r.byte(0) & 15; }
  OUTRIDER_UNPACK static auto codes(const auto& r, int block, int octet) {
    return split(r.word(kBody + 16 * block + 4 * octet));
  }
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> completed(CodesOf<Reader> codes, const Reader& r, int /*octet*/) {
    const auto added = (16 - zero_point(r)) * kEachByte;
    return {codes.low + added, codes.high + added};
  }
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) {
    return r.from_bits(r.pair(1) << 16 | (r.byte(0) & 0xe0) << 8);
  }
};

template <WeightType Type, int WordsBegin, int Body>
struct E4m3 : Basics<Type, WordsBegin, Body> {
  static constexpr int kCodeBits = 8;
  static constexpr int kBody = Body;
  template <class Reader>
  OUTRIDER_UNPACK static CodesOf<Reader> codes(const Reader& r, int block, int octet) {
    const int at = Body + kGenericBlock * block + 8 * octet;
    return {r.pair(at) | r.pair(at + 2) << 16, r.pair(at + 4) | r.pair(at + 6) << 16};
  }
};

struct Fp8 : E4m3<WeightType::FP8, 0, 4> {
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) { return r.from_bits(r.word(0)); }
};

struct Mxfp8 : E4m3<WeightType::MXFP8, 1, 1> {
  OUTRIDER_UNPACK static auto scale(const auto& r, int /*block*/, int /*part*/) { return half_power(r, r.byte(0)) * 2; }
};

template <class... Format>
struct List {};
using All = List<Q40, Q41, Q50, Q51, Q2K, Q3K, Iq4Nl, Iq4Xs, Mxfp4, Iq3S, Iq3Xxs, Iq2S, Iq2Xs, Iq2Xxs, Iq1S, Iq1M, Tq10,
                 Tq20, Q10, Q20, Nvfp4, Int4<WeightType::INT4_G32>, Int4<WeightType::INT4_G128>, Fp8, Mxfp8>;

template <WeightType Type, class First, class... Rest>
constexpr auto find(List<First, Rest...> /*codes*/) {
  if constexpr (First::kType == Type) {
    return First{};
  } else {
    return find<Type>(List<Rest...>{});
  }
}

}  // namespace generic

template <WeightType Type>
using FormatOf = decltype(generic::find<Type>(generic::All{}));

// Calls `use` with a generic type's Format.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Use, class... Format>
OUTRIDER_UNPACK void with_format_among(generic::List<Format...> /*codes*/, WeightType type, const Use& use) {
  static_cast<void>(((type == Format::kType && (use(Format{}), true)) || ...));
}

OUTRIDER_UNPACK void with_format(WeightType type, const auto& use) { with_format_among(generic::All{}, type, use); }

// The blocks of 32 columns in one stored block.
template <class Format>
inline constexpr int kBlocksOf = block_size(Format::kType).values / kGenericBlock;

// Whether quant = code + quant(0).
template <class Format>
inline constexpr bool kIsLinear = Format::quant(8) == Format::quant(0) + 8;

template <class Format, class Reader>
OUTRIDER_UNPACK CodesOf<Reader> whole_codes(const Reader& r, int block, int octet) {
  return Format::completed(Format::codes(r, block, octet), r, octet);
}

// The quants of codes `first` to `first` + 3, plus `offset`, as bytes.
template <class Format>
constexpr std::uint32_t quant_bytes(int first, int offset) {
  std::uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= static_cast<std::uint32_t>((Format::quant(first + i) + offset) & 255) << (8 * i);
  return bytes;
}

}  // namespace outrider
