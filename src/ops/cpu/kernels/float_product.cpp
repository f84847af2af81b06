// F32, F16, BF16 and 8-bit float panels times FP32 rows.
#include <cstddef>

#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/generic_codec.h"
#include "ops/cpu/kernels/tiles.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

// Each codec reads the weights of one column and vector from a pair of columns.
struct F32 {
  static constexpr int kPairBytes = 8 * kPanelRows;
  OUTRIDER_INLINE static Floats weights(const std::byte* pair, int column, int vector) {
    return load(pair + (2 * column + vector) * kVectorBytes);
  }
};

struct F16 {
  static constexpr int kPairBytes = 4 * kPanelRows;
  OUTRIDER_INLINE static Floats weights(const std::byte* pair, int column, int vector) {
    return widen(load<Halves>(pair + (2 * column + vector) * sizeof(Halves)));
  }
};

struct BF16 {
  static constexpr int kPairBytes = 4 * kPanelRows;
  OUTRIDER_INLINE static Floats weights(const std::byte* pair, int column, int vector) {
    const auto both = load<Words>(pair + vector * kVectorBytes);
    return as<Floats>(column == 0 ? both << 16 : both & 0xffff0000);
  }
};

template <int kRows>
OUTRIDER_INLINE void add_column(Floats (&sums)[kRows][2], Floats low, Floats high, const float* const (&inputs)[kRows],
                                std::size_t column) {
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats input = splat(inputs[r][column]);
    sums[r][0] = multiply_add(low, input, sums[r][0]);
    sums[r][1] = multiply_add(high, input, sums[r][1]);
  }
}

template <int kRows>
OUTRIDER_INLINE void write_tile(const PanelProduct& product, int first_row, int first, const Floats (&sums)[kRows][2]) {
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) {
    write_outputs(product, first_row + r, first, sums[r][0]);
    write_outputs(product, first_row + r, first + kLanes, sums[r][1]);
  }
}

template <class Codec, int kRows>
void multiply_tile(const PanelProduct& product, int first_row) {
  const std::size_t columns = product.columns;
  const float* inputs[kRows];
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) inputs[r] = product.values + source_row(product, first_row + r) * columns;

  const std::byte* pair = product.panels;
  for (int first = 0; first < product.outputs; first += kPanelRows) {
    Floats sums[kRows][2] = {};
    for (std::size_t column = 0; column < columns; column += 2, pair += Codec::kPairBytes) {
      prefetch_ahead<Codec::kPairBytes>(pair);
      OUTRIDER_UNROLL
      for (int c = 0; c < 2; ++c) {
        add_column(sums, Codec::weights(pair, c, 0), Codec::weights(pair, c, 1), inputs, column + c);
      }
    }
    write_tile(product, first_row, first, sums);
  }
}

// In FP16's place, the bits of an E4M3 number are worth 2^-8 of it.
OUTRIDER_INLINE Floats shrunk_e4m3(Halves pair, int column) {
  using SignedHalves = std::int16_t __attribute__((vector_size(sizeof(Halves))));
  return widen(as<Halves>(as<SignedHalves>(column == 0 ? pair << 8 : pair) >> 1) & 0xbf80);
}

template <class Format, int kRows>
void multiply_e4m3_tile(const PanelProduct& product, int first_row) {
  constexpr int kStoredBytes = block_size(Format::kType).bytes * kPanelRows;
  const int blocks = product.columns / kGenericBlock;
  const float* inputs[kRows];
  OUTRIDER_UNROLL
  for (int r = 0; r < kRows; ++r) inputs[r] = product.values + source_row(product, first_row + r) * product.columns;

  const std::byte* panel = product.panels;
  for (int first = 0; first < product.outputs; first += kPanelRows) {
    Floats sums[kRows][2] = {};
    for (int block = 0; block < blocks; ++block) {
      const PanelReader readers[2] = {reader_of<Format>(panel, block, 0), reader_of<Format>(panel, block, 1)};
      const Floats scales[2] = {Format::scale(readers[0], 0, 0) * 256, Format::scale(readers[1], 0, 0) * 256};
      const std::ptrdiff_t start = Format::kBody + (block & (kBlocksOf<Format> - 1)) * kGenericBlock;
      for (int column = 0; column < kGenericBlock; column += 2) {
        prefetch_ahead<2 * kPanelRows>(readers[0].start + (start + column) * kPanelRows);
        OUTRIDER_UNROLL
        for (int c = 0; c < 2; ++c) {
          const Floats low = shrunk_e4m3(readers[0].pairs(start + column), c) * scales[0];
          const Floats high = shrunk_e4m3(readers[1].pairs(start + column), c) * scales[1];
          add_column(sums, low, high, inputs, block * kGenericBlock + column + c);
        }
      }
    }
    panel += std::ptrdiff_t{kStoredBytes} * ((blocks + kBlocksOf<Format> - 1) / kBlocksOf<Format>);
    write_tile(product, first_row, first, sums);
  }
}

template <class Format>
void multiply_e4m3(const PanelProduct& product) {
  for_each_tile<kFloatTileRows>(product.rows,
                                [&]<int kRows>(int first) { multiply_e4m3_tile<Format, kRows>(product, first); });
}

template <class Codec>
void multiply(const PanelProduct& product) {
  for_each_tile<kFloatTileRows>(product.rows,
                                [&]<int kRows>(int first) { multiply_tile<Codec, kRows>(product, first); });
}

}  // namespace

void multiply_floats(const PanelProduct& product) {
  if (product.type == WeightType::BF16) {
    multiply<BF16>(product);
  } else if (product.type == WeightType::F16) {
    multiply<F16>(product);
  } else if (product.type == WeightType::FP8) {
    multiply_e4m3<generic::Fp8>(product);
  } else if (product.type == WeightType::MXFP8) {
    multiply_e4m3<generic::Mxfp8>(product);
  } else {
    multiply<F32>(product);
  }
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
