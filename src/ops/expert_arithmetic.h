// The arithmetic of a quantised routed expert, fixed so that the CPU and the GPU round alike. It decides bits.
//
// Activations are quantised to 8 bits in blocks of 32, with input scale = max|x| / 127 and quantise_input(x, max|x|).
// A weight is scale * quant - minimum, where the quant is an integer (twice the number for FP4, eight times for IQ1,
// and less the zero point for INT4), and scale and minimum are the FP32 products of the file's factors, which are exact
// but for NVFP4's. With `dot` the exact integer sum over a block, a partial sum takes in each block as
// sum = fma(term, input scale, sum). A type with one scale for a block has
//   term = scale * dot
//   term = fma(-minimum, sum of input quants, term)   for Q4_K, Q5_K, Q4_1 and Q5_1
// and one with a scale for each half (Q6_K, Q2_K, Q3_K, IQ2_XS, IQ2_S, IQ1_M and NVFP4) has
//   term = fma(second scale, second half's dot, first scale * first half's dot)
//   term = fma(-second minimum, second half's sum, fma(-first minimum, first half's sum, term))   for Q2_K
// `down` is one partial sum over all blocks in order. `gate` and `up` split K into kExpertSplits partial sums, added in
// order; column c is in sum (c / kExpertSplitColumns) % kExpertSplits. Then hidden = expert_silu(gate) * up.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "ops/portable.h"
#include "ops/sum_order.h"

namespace outrider::ops {

OUTRIDER_PORTABLE float input_scale(float largest) { return largest / 127.0F; }

OUTRIDER_PORTABLE int quantise_input(float value, float largest) {
  constexpr float kSmallest = 1e-30F;  // keeps the quotient finite
  return static_cast<int>(rintf(value * (127.0F / fmaxf(largest, kSmallest))));
}

// Built from correctly rounded operations alone, because the libraries' exp differ. Good to 3e-7.
OUTRIDER_PORTABLE float expert_silu(float x) {
  const float exponent = fminf(fmaxf(-x, -80.0F), 80.0F);
  const float whole = rintf(exponent * std::bit_cast<float>(0x3fb8aa3b));  // log2(e)
  const float rest = fmaf(whole, 2.12194440e-4F, fmaf(whole, -0.693359375F, exponent));
  float series = fmaf(rest, 1.0F / 720, 1.0F / 120);
  series = fmaf(rest, series, 1.0F / 24);
  series = fmaf(rest, series, 1.0F / 6);
  series = fmaf(rest, series, 0.5F);
  series = fmaf(rest, series, 1.0F);
  series = fmaf(rest, series, 1.0F);
  const auto power = std::bit_cast<float>((static_cast<std::int32_t>(whole) + 127) << 23);
  return x / fmaf(series, power, 1.0F);
}

}  // namespace outrider::ops
