#include "formats/codecs.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "formats/generic_row.h"
#include "formats/half.h"

namespace outrider {
namespace {

constexpr std::size_t kGroup = 32;  // values that share a scale in Q8_0, Q4_K and Q5_K
constexpr std::size_t kGroups = 8;  // in a K block
constexpr std::size_t kQ6Group = 16;

float ratio(float value, float scale) { return std::abs(scale) < 1e-30F ? 0 : value / scale; }

// The nearest of 0..top, without a library call so that loops over it are vectorised. NaN gives 0.
int nearest_quant(float value, int top) {
  return static_cast<int>(std::min(static_cast<float>(top), std::max(0.0F, value + 0.5F)));
}

// A block's factor must not round down, or its largest group would be clipped.
std::uint16_t f16_at_least(float value) {
  const std::uint16_t half = f16_from_float(value);
  return float_from_f16(half) < value ? half + 1 : half;
}

float farthest_from_zero(const float* values, std::size_t count) {
  return *std::max_element(values, values + count, [](float a, float b) { return std::abs(a) < std::abs(b); });
}

template <class Stored, auto Widen, auto Narrow>
struct FloatBlock {
  Stored value;
  void decode(float* out) const { *out = Widen(value); }
  void encode(const float* in) { value = Narrow(*in); }
};

struct Q8Block {
  std::uint16_t scale;
  std::array<std::int8_t, kGroup> quants;

  void decode(float* out) const {
    const float own_scale = float_from_f16(scale);
    for (std::size_t i = 0; i < kGroup; ++i) out[i] = own_scale * static_cast<float>(quants[i]);
  }

  void encode(const float* in) {
    scale = f16_at_least(std::abs(farthest_from_zero(in, kGroup)) / 127);
    const float inverse = ratio(1, float_from_f16(scale));
    for (std::size_t i = 0; i < kGroup; ++i) {
      quants[i] = static_cast<std::int8_t>(nearest_quant((in[i] * inverse) + 127, 254) - 127);
    }
  }
};

// How Q4_K and Q5_K begin: each group has a 6-bit scale and a 6-bit minimum, which two FP16 factors multiply.
struct GroupScales {
  std::uint16_t scale_factor;
  std::uint16_t minimum_factor;
  std::array<std::uint8_t, 12> packed;

  // `part` is 0 for the scale and 4 for the minimum.
  [[nodiscard]] float six_bits(std::size_t group, std::size_t part) const {
    if (group < 4) return static_cast<float>(packed[group + part] & 63);
    return static_cast<float>(((packed[group + 4] >> part) & 15) | ((packed[group - 4 + part] >> 6) << 4));
  }

  void set_six_bits(std::size_t group, std::size_t part, int value) {
    if (group < 4) {
      packed[group + part] |= value;
    } else {
      packed[group + 4] |= (value & 15) << part;
      packed[group - 4 + part] |= (value >> 4) << 6;
    }
  }

  [[nodiscard]] float group_scale(std::size_t group) const { return float_from_f16(scale_factor) * six_bits(group, 0); }
  [[nodiscard]] float minimum(std::size_t group) const { return float_from_f16(minimum_factor) * six_bits(group, 4); }

  // Chooses the scales, and gives each value's quant in 0..top.
  std::array<std::uint8_t, kGroups * kGroup> fit(const float* in, int top) {
    std::array<float, kGroups> minimums{};
    std::array<float, kGroups> highest{};
    for (std::size_t group = 0; group < kGroups; ++group) {
      float low = 0;
      float high = in[group * kGroup];
      for (std::size_t i = 0; i < kGroup; ++i) {
        low = std::min(low, in[(group * kGroup) + i]);
        high = std::max(high, in[(group * kGroup) + i]);
      }
      minimums[group] = std::abs(low);
      highest[group] = high;
    }
    minimum_factor = f16_at_least(std::ranges::max(minimums) / 63);
    std::array<float, kGroups> wanted_scales{};
    for (std::size_t group = 0; group < kGroups; ++group) {
      set_six_bits(group, 4, nearest_quant(ratio(minimums[group], float_from_f16(minimum_factor)), 63));
      wanted_scales[group] = std::max(0.0F, highest[group] + minimum(group)) / static_cast<float>(top);
    }
    scale_factor = f16_at_least(std::ranges::max(wanted_scales) / 63);
    std::array<std::uint8_t, kGroups * kGroup> quants{};
    for (std::size_t group = 0; group < kGroups; ++group) {
      set_six_bits(group, 0, nearest_quant(ratio(wanted_scales[group], float_from_f16(scale_factor)), 63));
      const float inverse = ratio(1, group_scale(group));
      const float offset = minimum(group);
      for (std::size_t i = group * kGroup; i < (group + 1) * kGroup; ++i) {
        quants[i] = static_cast<std::uint8_t>(nearest_quant((in[i] + offset) * inverse, top));
      }
    }
    return quants;
  }
};

// A block of Q4_K or Q5_K. For Q5_K, 32 bytes come first that hold a fifth bit for each group. Then two neighbouring
// groups share 32 bytes of nibbles, the first in the low halves.
template <int Bits>
struct KBlock {
  static constexpr std::size_t kNibbles = Bits == 5 ? kGroup : 0;
  GroupScales scales;
  std::array<std::uint8_t, kNibbles + (kGroups * kGroup / 2)> bytes;

  void decode(float* out) const {
    for (std::size_t group = 0; group < kGroups; ++group) {
      const float scale = scales.group_scale(group);
      const float minimum = scales.minimum(group);
      for (std::size_t i = 0; i < kGroup; ++i) {
        int quant = (bytes[kNibbles + (group / 2 * kGroup) + i] >> (group % 2 * 4)) & 15;
        if constexpr (Bits == 5) quant |= ((bytes[i] >> group) & 1) << 4;
        out[(group * kGroup) + i] = (scale * static_cast<float>(quant)) - minimum;
      }
    }
  }

  void encode(const float* in) {
    const auto quants = scales.fit(in, (1 << Bits) - 1);
    for (std::size_t group = 0; group < kGroups; ++group) {
      for (std::size_t i = 0; i < kGroup; ++i) {
        bytes[kNibbles + (group / 2 * kGroup) + i] |= (quants[(group * kGroup) + i] & 15) << (group % 2 * 4);
        if constexpr (Bits == 5) bytes[i] |= (quants[(group * kGroup) + i] >> 4) << group;
      }
    }
  }
};

struct Q6Block {
  static constexpr std::size_t kScales = 16;
  std::array<std::uint8_t, 128> low;
  std::array<std::uint8_t, 64> high;
  std::array<std::int8_t, kScales> scales;
  std::uint16_t scale_factor;

  // Where the four low and two high bits of a group's values lie.
  struct Place {
    std::size_t low;
    std::size_t low_shift;
    std::size_t high;
    std::size_t high_shift;
  };
  static Place place(std::size_t group) {
    const std::size_t half = group / 8;
    const std::size_t first = group % 8 * kQ6Group;
    return {(half * 64) + (first % 64), first / 64 * 4, (half * 32) + (first % 32), first / 32 * 2};
  }

  [[nodiscard]] float group_scale(std::size_t group) const {
    return float_from_f16(scale_factor) * static_cast<float>(scales[group]);
  }

  void decode(float* out) const {
    for (std::size_t group = 0; group < kScales; ++group) {
      const Place at = place(group);
      const float own_scale = group_scale(group);
      for (std::size_t i = 0; i < kQ6Group; ++i) {
        const int quant = ((low[at.low + i] >> at.low_shift) & 15) | (((high[at.high + i] >> at.high_shift) & 3) << 4);
        out[(group * kQ6Group) + i] = own_scale * static_cast<float>(quant - 32);
      }
    }
  }

  void encode(const float* in) {
    std::array<float, kScales> wanted_scales{};
    for (std::size_t group = 0; group < kScales; ++group) {
      wanted_scales[group] = farthest_from_zero(in + (group * kQ6Group), kQ6Group) / -32;
    }
    scale_factor = f16_at_least(std::abs(farthest_from_zero(wanted_scales.data(), kScales)) / 127);
    for (std::size_t group = 0; group < kScales; ++group) {
      const int scale = nearest_quant(ratio(wanted_scales[group], float_from_f16(scale_factor)) + 127, 254) - 127;
      scales[group] = static_cast<std::int8_t>(scale);
      const Place at = place(group);
      const float inverse = ratio(1, group_scale(group));
      for (std::size_t i = 0; i < kQ6Group; ++i) {
        const int quant = nearest_quant((in[(group * kQ6Group) + i] * inverse) + 32, 63);
        low[at.low + i] |= (quant & 15) << at.low_shift;
        high[at.high + i] |= (quant >> 4) << at.high_shift;
      }
    }
  }
};

// Calls visit with a zeroed block of the type.
template <typename Visit>
void with_block(WeightType type, const Visit& visit) {
  switch (type) {
    case WeightType::F32:
      return visit(FloatBlock<float, std::identity{}, std::identity{}>{});
    case WeightType::F16:
      return visit(FloatBlock<std::uint16_t, float_from_f16, f16_from_float>{});
    case WeightType::BF16:
      return visit(FloatBlock<std::uint16_t, float_from_bf16, bf16_from_float>{});
    case WeightType::Q8_0:
      return visit(Q8Block{});
    case WeightType::Q4_K:
      return visit(KBlock<4>{});
    case WeightType::Q5_K:
      return visit(KBlock<5>{});
    case WeightType::Q6_K:
      return visit(Q6Block{});
    default:
      throw std::invalid_argument(fmt::format("{} can be read but not written", type_name(type)));
  }
}

template <class Format>
void decode_generic(const std::byte* row, std::span<float> values) {
  for (std::size_t block = 0; block < values.size() / kGenericBlock; ++block) {
    const auto index = static_cast<int>(block % kBlocksOf<Format>);
    const RowReader reader{row + block / kBlocksOf<Format> * block_size(Format::kType).bytes};
    for (int octet = 0; octet < kOctets; ++octet) {
      const int part = octet * Format::kParts / kOctets;
      const float scale = Format::scale(reader, index, part);
      const auto [low, high] = whole_codes<Format>(reader, index, octet);
      const std::uint64_t codes = low | std::uint64_t{high} << 32;
      for (std::size_t i = 0; i < 8; ++i) {
        float value = scale * code_value<Format>(codes >> (8 * i) & 255);
        if constexpr (Format::kHasMinimum) value += Format::negated_minimum(reader, index, part);
        values[block * kGenericBlock + 8 * octet + i] = value;
      }
    }
  }
}

std::size_t block_count(WeightType type, std::size_t values, std::size_t bytes) {
  if (values % column_unit(type) != 0 || bytes != row_bytes(type, values)) {
    throw std::invalid_argument(fmt::format("{} values do not make {} bytes of {}", values, bytes, type_name(type)));
  }
  return values / block_size(type).values;
}

}  // namespace

std::string_view type_name(WeightType type) {
  constexpr std::array<std::string_view, kWeightTypes.size()> kNames = {
      "F32",   "F16",   "BF16",   "Q8_0",   "Q4_K",  "Q5_K",  "Q6_K",     "Q4_0",      "Q4_1",   "Q5_0",    "Q5_1",
      "Q2_K",  "Q3_K",  "IQ4_NL", "IQ4_XS", "MXFP4", "IQ3_S", "IQ3_XXS",  "IQ2_S",     "IQ2_XS", "IQ2_XXS", "IQ1_S",
      "IQ1_M", "TQ1_0", "TQ2_0",  "Q1_0",   "Q2_0",  "NVFP4", "INT4_G32", "INT4_G128", "FP8",    "MXFP8"};
  return kNames.at(static_cast<std::size_t>(type));
}

void decode_weights(WeightType type, std::span<const std::byte> bytes, std::span<float> values) {
  const std::size_t blocks = block_count(type, values.size(), bytes.size());
  if (is_generic(type))
    return with_format(type, [&]<class Format>(Format) { decode_generic<Format>(bytes.data(), values); });
  const std::size_t stride = block_size(type).values;
  with_block(type, [&](auto block) {
    for (std::size_t i = 0; i < blocks; ++i) {
      std::memcpy(&block, &bytes[i * sizeof block], sizeof block);
      block.decode(&values[i * stride]);
    }
  });
}

void encode_weights(WeightType type, std::span<const float> values, std::span<std::byte> bytes) {
  const std::size_t blocks = block_count(type, values.size(), bytes.size());
  const std::size_t stride = block_size(type).values;
  with_block(type, [&](const auto zeroed) {
    for (std::size_t i = 0; i < blocks; ++i) {
      auto block = zeroed;
      block.encode(&values[i * stride]);
      std::memcpy(&bytes[i * sizeof block], &block, sizeof block);
    }
  });
}

}  // namespace outrider
