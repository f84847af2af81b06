// Quantised panels times blocks of integer inputs, by the rules of expert_arithmetic.h.
#include <cstddef>
#include <cstdint>

#include "ops/cpu/kernels/block_product.h"
#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/tiles.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

template <Dot kDot, class Codec, int kRows>
void multiply_tile(const PanelProduct& product, int first_row) {
  const int blocks = product.columns / kInputBlock;
  const int partial_sums = product.partial_sums;
  const std::byte* weights = product.panels;
  for (int first = 0; first < product.outputs; first += kPanelRows) {
    const InputBlock* inputs[kRows];
    OUTRIDER_UNROLL
    for (int r = 0; r < kRows; ++r) inputs[r] = product.blocks + source_row(product, first_row + r) * blocks;
    Floats sums[kExpertSplits][kRows][2];
    for (int i = 0; i < partial_sums; ++i) {
      OUTRIDER_UNROLL
      for (int r = 0; r < kRows; ++r) sums[i][r][0] = sums[i][r][1] = Floats{};
    }
    for (int span = 0; span * kSpanBlocks < blocks; ++span) {
      const Codec codecs[2] = {Codec({weights, 0}), Codec({weights, 1})};
      const int count = smaller(kSpanBlocks, blocks - span * kSpanBlocks);
      for (int block = 0; block < count; ++block, weights += Codec::kBlockBytes) {
        prefetch_ahead<Codec::kBlockBytes>(weights + Codec::kScalesAhead);
        add_block<kDot>(codecs, block, inputs, sums[span & (partial_sums - 1)]);
        OUTRIDER_UNROLL
        for (const InputBlock*& input : inputs) ++input;
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < 2; ++v) {
        for (int i = 1; i < partial_sums; ++i) sums[0][r][v] += sums[i][r][v];
        write_outputs(product, first_row + r, first + v * kLanes, sums[0][r][v]);
      }
    }
  }
}

template <Dot kDot, class Codec>
void multiply(const PanelProduct& product) {
  for_each_tile<tile_rows(kDot)>(product.rows,
                                 [&]<int kRows>(int first) { multiply_tile<kDot, Codec, kRows>(product, first); });
}

template <class Codec>
void multiply_by_bits(const PanelProduct& product) {
  // Elsewhere Q8_0's signed bytes are multiplied as pairs.
  if constexpr (Codec::kTopQuant < 64 || kIsNeon) {
    if (product.bits == InputBits::Eight) return multiply<Dot::Bytes, Codec>(product);
  }
  multiply<Dot::Pairs, Codec>(product);
}

constexpr int pair_order(int lane) { return (lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1; }

}  // namespace

void multiply_quantised(const PanelProduct& product) {
  const bool is_q8 = product.type == WeightType::Q8_0;  // which has little to unpack
  if (product.type > WeightType::Q6_K || product.rows >= (is_q8 ? kLeastPatchedRows : kLeastWidenedRows)) {
    multiply_staged(product);
  } else if (is_q8) {
    multiply_by_bits<Q8>(product);
  } else if (product.type == WeightType::Q4_K) {
    multiply_by_bits<Q4OrQ5<4>>(product);
  } else if (product.type == WeightType::Q5_K) {
    multiply_by_bits<Q4OrQ5<5>>(product);
  } else {
    multiply_by_bits<Q6>(product);
  }
}

void quantise(const float* values, int count, InputBits bits, InputBlock* blocks) {
  constexpr float kTopPair = kIsNeon ? 127 * 256 + 127 : 32767;  // on NEON both of its bytes are signed
  const float top_quant = bits == InputBits::Eight ? 127.0F : kTopPair;
  for (InputBlock* block = blocks; block < blocks + count / kInputBlock; ++block, values += kInputBlock) {
    Floats sizes{};
    OUTRIDER_UNROLL
    for (int i = 0; i < kInputBlock; i += kLanes) {
      sizes = larger(as<Floats>(load<Words>(values + i) & 0x7fffffff), sizes);
    }
    const float largest = largest_lane(sizes)[0];
    const float quants_per_unit = top_quant / (largest > 1e-30F ? largest : 1e-30F);
    Words halves[2] = {};
    OUTRIDER_UNROLL
    for (int i = 0; i < kInputBlock; i += kLanes) {
      const Ints quants = to_ints(rounded(load(values + i) * quants_per_unit));
      halves[2 * i / kInputBlock] += as<Words>(quants);
      if constexpr (kIsNeon) {
        store(block->quants + i / 2, __builtin_convertvector((as<Words>(quants) + 128) >> 8, Bytes));
      } else {
        store(block->quants + i, __builtin_convertvector(rearrange<pair_order>(quants), Halves));
      }
      if (bits == InputBits::Eight || kIsNeon) store(block->bytes + i, __builtin_convertvector(quants, Bytes));
    }
    // Unsigned, so that inputs that are not finite give nonsense rather than an overflow.
    const std::uint32_t first = sum_of_lanes(halves[0])[0];
    const std::uint32_t second = sum_of_lanes(halves[1])[0];
    block->scale = largest / top_quant;
    block->sum = static_cast<float>(as<std::int32_t>(first + second));
    block->offset_starts[0] = as<std::int32_t>(-first * 32);
    block->offset_starts[1] = as<std::int32_t>(-second * 32);
  }
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
