// The dense GEMMs of a tree step: out[row, n] = sum over k of weights[n, k] * in[row, k], where M is the step's rows.
// Weights are tiles in their own type (tiles/layout.h), inputs are FP16 and sums are FP32. Few rows take the small-M
// kernel (small_m.h) and many the large-M one (large_m.h). Both split K as sum_order.h says, and give the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ops/project.h"
#include "ops/sum_order.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

class Context;
struct QuantSlab;

enum class Epilogue : std::uint8_t { Floats, Gated, Residual, NewResidual };

struct Gemm {
  Epilogue epilogue = Epilogue::Floats;
  Tiles weights;
  Tiles up;             // only if Gated, whose result is SiLU(weights in) * (up in)
  void* out = nullptr;  // floats, or FP16 if Gated
  int out_stride = 0;
};

constexpr int matrices_of(const Gemm& gemm) { return gemm.epilogue == Epilogue::Gated ? 2 : 1; }
constexpr bool writes_residual(const Gemm& gemm) { return gemm.epilogue >= Epilogue::Residual; }

constexpr SplitK split_k(const Gemm& gemm, int columns) {
  return ops::split_k(gemm.weights.whole_tiles, gemm.weights.chunks, columns, matrices_of(gemm));
}

// Extra blocks of the router's launch quantise the normed residual to 8 bits for the routed experts, saving a launch.
struct QuantiseJob {
  const float* norm = nullptr;  // null if the operand is no norm's result, and is quantised as it is
  QuantSlab* quants = nullptr;
  float* deferred_scales = nullptr;  // each row's RMSNorm factor, which the FP16 operand still lacks
};

struct GemmGroup {
  Operand in;
  int rows = 0;
  int count = 0;
  std::array<Gemm, kMaxProjections> gemms;
  Residual residual;  // the residual epilogues write it, and `quantise` reads it
  QuantiseJob quantise;

  [[nodiscard]] std::span<const Gemm> all() const { return std::span(gemms).first(count); }
};

// Generic codecs run in kernel instances of their own, none of which is half-occupancy.
inline bool has_generic_type(const GemmGroup& work) {
  return std::ranges::any_of(work.gemms, [](const Gemm& p) {
    return needs_all_types(p.weights.type, kQuickDenseType) || needs_all_types(p.up.type, kQuickDenseType);
  });
}

void launch_gemms(Context& context, const GemmGroup& work);

}  // namespace outrider::ops::cuda
