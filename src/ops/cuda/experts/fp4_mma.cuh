// The sums of int8_mma.cuh for NVFP4 and a group of up to four rows, in far fewer instructions. Unpacking bounds this
// type, and the MMA has rows to spare. So each input row is loaded as an even and an odd one, which keep the first and
// the second half of each block. A row that is alone takes all eight, two for each block of a chunk.
#pragma once

#include "ops/cuda/experts/int8_mma.cuh"

namespace outrider::ops::cuda {

// The products of the positive codes, and those of the negative ones' magnitudes.
class Fp4Dots {
 public:
  using Format = FormatOf<WeightType::NVFP4>;

  // `zero` hides the table, which as a constant the compiler would load anew for every other use.
  OUTRIDER_DEVICE void add(const GpuShare<Format>& share, int block, uint2 inputs, Word zero) {
    constexpr Word kSmall = quant_bytes<Format>(0, 0);
    constexpr Word kLarge = quant_bytes<Format>(4, 0);
    constexpr Word kSigns = 0x88888888;
    // A selector's high bit makes prmt give the sign of its byte, so a negative code gives 0.
    const auto four = [&](Word codes) { return GpuMachine::pick_bytes(kSmall + zero, kLarge, codes); };
    const auto positive = [&](Word upper, Word lower) {
      return Fragment{four(upper), four(lower), four(upper >> 16), four(lower >> 16)};
    };
    const Word upper = share.nibbles(block, 0);
    const Word lower = share.nibbles(block, 1);
    plus_ = mma_int8(positive(upper, lower), inputs.x, inputs.y, plus_);
    minus_ = mma_int8(positive(upper ^ kSigns, lower ^ kSigns), inputs.x, inputs.y, minus_);
  }

  // The term of expert_arithmetic.h, if this lane's dots are of that block of the share.
  OUTRIDER_DEVICE float term(const GpuShare<Format>& share, int block, int half) const {
    const Word bytes = GpuMachine::pick_bytes(share.scale_bytes(half), 0, 0x4140 + 0x0202 * block);
    const float2 shrunk = __half22float2(as_halves(bytes << 7 & 0x3f803f80U));
    const float factor = share.factor(0) * 0x1p7F;
    const auto dot = [&](int i) { return __int_as_float(plus_[2 * half + i]) - __int_as_float(minus_[2 * half + i]); };
    return fmaf(shrunk.y * factor, dot(1), shrunk.x * factor * dot(0));
  }

 private:
  // A small integer added to these bits gives the float 1.5 * 2^23 plus that integer.
  static constexpr int kBias = 0x4b400000;

  std::array<int, 4> plus_{kBias, kBias, kBias, kBias};
  std::array<int, 4> minus_ = plus_;
};

// Lanes 8p to 8p + 7 must have loaded the row in place p, or if it is `Alone` all the same row.
template <bool Alone, std::size_t Height>
OUTRIDER_DEVICE void multiply_fp4(std::array<Sums, Height>& sums, const std::byte* chunks,
                                  const QuantInputs<WeightType::NVFP4>& inputs) {
  constexpr int kBlocks = chunk_columns(WeightType::NVFP4) / kInputBlock;
  static_assert(2 * kBlocks == kGroupRows);
  const int lane = lane_index();
  const Word zero = __float_as_uint(inputs.blocks.x) >> 31;  // no scale is negative
  const auto share = [&](std::size_t tile, int block) {
    return GpuShare<Fp4Dots::Format>(chunks + tile * chunk_bytes(WeightType::NVFP4), block / 2, lane);
  };
  const auto quants = [&](int block) {
    const uint4 both = inputs.quants[block / 2];
    const bool kept = (lane / 4 % 2 == 0) == (lane % 4 < 2) && (!Alone || lane / 8 == block);
    return !kept ? uint2{} : (block % 2 == 0 ? uint2{both.x, both.y} : uint2{both.z, both.w});
  };
  const auto input_scale = [&](int block) {
    return __shfl_sync(kAllLanes, block % 2 == 0 ? inputs.blocks.x : inputs.blocks.z, lane % 4 * 8 + block / 2);
  };
  std::array<Fp4Dots, Height> dots;
  if constexpr (Alone) {
#pragma unroll
    for (std::size_t i = 0; i < kBlocks * Height; ++i) {
      const int block = static_cast<int>(i / Height);
      dots[i % Height].add(share(i % Height, block), block % 2, quants(block), zero);
    }
  }
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const float scale = input_scale(block);
#pragma unroll
    for (std::size_t i = 0; i < Height; ++i) {
      if constexpr (!Alone) {
        dots[i] = {};
        dots[i].add(share(i, block), block % 2, quants(block), zero);
      }
      const int own = Alone ? lane % 4 : block;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float term = dots[i].term(share(i, own), own % 2, half);
        sums[i][2 * half] = fmaf(Alone ? __shfl_sync(kAllLanes, term, block, kBlocks) : term, scale, sums[i][2 * half]);
      }
    }
  }
}

}  // namespace outrider::ops::cuda
