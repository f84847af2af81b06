// What both schedules of gemm.h do around their sums.
#pragma once

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

OUTRIDER_DEVICE int log2_of(int power) { return __ffs(power) - 1; }

// What a sum is still to be multiplied by, if its operand's norm was deferred.
OUTRIDER_DEVICE float deferred_scale(const Operand& in, float squares, float inverse_width) {
  return rsqrtf(fmaf(squares, inverse_width, in.epsilon)) / kDeferredNormScale;
}

// For an output that is not the residual. up() gives the second matrix's value.
OUTRIDER_DEVICE void store_product(const Product& product, int row, int column, float value, auto&& up) {
  if (product.output == Output::Gated) {
    static_cast<half*>(product.out)[row * product.out_stride + column] = to_half(silu(value) * up());
  } else {
    static_cast<float*>(product.out)[row * product.out_stride + column] = value;
  }
}

}  // namespace outrider::ops::cuda
