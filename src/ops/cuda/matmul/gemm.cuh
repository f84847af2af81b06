// The epilogue code that the small-M and large-M kernels share.
#pragma once

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

OUTRIDER_DEVICE int log2_of(int power) { return __ffs(power) - 1; }

// The RMSNorm factor by which a sum must be multiplied if its operand's norm was deferred (see residual.cuh).
OUTRIDER_DEVICE float deferred_scale(const Operand& in, float squares, float inverse_width) {
  return rsqrtf(fmaf(squares, inverse_width, in.epsilon)) / kDeferredNormScale;
}

// The epilogues that do not write the residual. up() gives the up matrix's value, and only Gated calls it.
OUTRIDER_DEVICE void store_output(const Gemm& gemm, int row, int column, float value, auto&& up) {
  if (gemm.epilogue == Epilogue::Gated) {
    static_cast<half*>(gemm.out)[row * gemm.out_stride + column] = to_half(silu(value) * up());
  } else {
    static_cast<float*>(gemm.out)[row * gemm.out_stride + column] = value;
  }
}

}  // namespace outrider::ops::cuda
