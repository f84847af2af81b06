// The GPU's layout of the generic types, filled and read on the host.
#include "ops/tiles/generic_chunk.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "formats/half.h"
#include "ops/host_chunks.h"
#include "ops/weights.h"

namespace outrider::ops {
namespace {

template <class Format>
using Share = GenericShare<Format, Host>;
using Octet = std::array<float, 8>;

// A lane's weights as each of the GPU's two kinds of product reads them.
template <class Format>
std::vector<Octet> read_octet(const Share<Format>& share, int block, int half) {
  const float scale = share.scale(block, half, share.own_part());
  std::vector<Octet> readings;
  if constexpr (is_quantised(Format::kType)) {
    const auto add = [&](const EightBytes& bytes, int offset) {
      Octet& octet = readings.emplace_back();
      for (int i = 0; i < 8; ++i) {
        const auto quant = static_cast<std::int8_t>((bytes[i / 4] >> (i % 4 * 8)) - offset);
        float& weight = octet[quant_column(i)] = scale * static_cast<float>(quant);
        if constexpr (Format::kHasMinimum) weight += share.negated_minimum(block, half, share.own_part());
      }
    };
    add(share.template quants<0>(block, half), 0);
    add(share.template quants<Share<Format>::unsigned_offset()>(block, half), Share<Format>::unsigned_offset());
  }
  if constexpr (Share<Format>::kIsE4m3 || Share<Format>::kIsE2m1) {
    const Pairs pairs = share.shrunk_floats(block, half);
    Octet& octet = readings.emplace_back();
    for (int i = 0; i < 8; ++i) {
      octet[i] = scale * (float_from_f16(pairs[i / 2] >> (i % 2 * 16)) * (Share<Format>::kIsE4m3 ? 0x1p8F : 0x1p15F));
    }
  }
  if constexpr (Share<Format>::kIsInt4) {
    Octet& octet = readings.emplace_back();
    for (int i = 0; const int shift : {0, 16, 8, 24, 4, 20, 12, 28}) {
      const auto nibble = static_cast<float>(share.paired_nibbles(block, half) >> shift & 15);
      octet[i++] = scale * (nibble - static_cast<float>(share.zero_point(block, half)));
    }
  }
  if constexpr (Format::kType == WeightType::NVFP4) {
    const float halved = float_from_f16(share.shrunk_scales(block) >> (16 * half)) * 0x1p7F;
    EXPECT_EQ(halved * share.factor(half), scale);
  }
  return readings;
}

// The chunk reaches past the last row, and past the last column where the type allows that.
template <class Format>
void check_chunk() {
  constexpr WeightType kType = Format::kType;
  constexpr int kColumns = chunk_columns(kType);
  Random random;
  const Weights weights = random_weights(random, kType, 13, kColumns - (column_unit(kType) == 32 ? 32 : 0));
  const Grid expected = weights.decoded();
  const auto source = [&](int row) {
    const int size = static_cast<int>(row_bytes(kType, weights.columns));
    return row < weights.rows ? Source{reinterpret_cast<const std::uint8_t*>(&weights.bytes[row * size]), size}
                              : Source{reinterpret_cast<const std::uint8_t*>(weights.bytes.data()), 0};
  };
  std::vector<std::byte> chunk(chunk_bytes(kType) + 1, std::byte{0xa5});
  for (int lane = 0; lane < kWarp; ++lane)
    Share<Format>::fill(chunk.data(), {source(lane / 4), source(lane / 4 + 8)}, lane);
  ASSERT_EQ(chunk.back(), std::byte{0xa5}) << weights.describe();

  for (int first = 0; first < kColumns; first += 8) {
    for (int row = 0; row < kTileRows; ++row) {
      Octet wanted{};
      if (row < weights.rows && first < weights.columns) std::copy_n(expected[row] + first, 8, wanted.begin());
      const Share<Format> share(chunk.data(), first / kSlab, row % 8 * 4 + first / 8 % 4);
      for (const Octet& octet : read_octet(share, first / 32 % 2, row / 8)) {
        ASSERT_TRUE(octet == wanted) << weights.describe() << ", row " << row << ", column " << first;
      }
    }
  }
}

TEST(GenericChunk, GivesEachLaneItsWeightsFromTheFilesBytes) {
  for (const WeightType type : kWeightTypes) {
    with_format(type, []<class Format>(Format) { check_chunk<Format>(); });
  }
}

}  // namespace
}  // namespace outrider::ops
