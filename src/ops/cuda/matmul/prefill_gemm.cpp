// Turns the projection operators of a prefill step into GEMMs, and those into launches.
#include "ops/cuda/matmul/prefill_gemm.h"

#include <algorithm>
#include <span>

#include "ops/cuda/operators.h"
#include "ops/cuda/shards/exchange.h"

namespace outrider::ops::cuda {

void launch_prefill_gemm(Context& context, const PrefillGemm& gemm) {
  const bool wgmma = context.card.has_wgmma;
  std::array matrices = gemm.matrices;
  std::span left(matrices.data(), gemm.count);
  // The small matrices come last; started first, they run beside the large ones.
  if (gemm.store == Store::Floats) std::ranges::reverse(left);
  PrefillGemm launch = gemm;
  while (!left.empty()) {
    const WeightType type = left.front().weights.type;
    const auto joins = [&](const PrefillMatrix& matrix) { return matrix.weights.type == type; };
    launch.count = wgmma ? static_cast<int>(std::ranges::stable_partition(left, joins).begin() - left.begin()) : 1;
    std::ranges::copy(left.first(launch.count), launch.matrices.begin());
    left = left.subspan(launch.count);
    if (gemm.store == Store::Gated && launch.count == 1) launch.store = left.empty() ? Store::TimesGate : Store::Halves;
    wgmma ? launch_prefill_wgmma(context, launch) : launch_prefill_mma(context, launch);
    launch.beside_previous = true;
    if (launch.experts.taken_jobs != nullptr) ++launch.experts.taken_jobs;
  }
}

void project_prefill(Context& context, const Project& op) {
  if (op.matrices.front().shard.ranks != nullptr) return project_shard(context, op, context.size.rows, true);
  PrefillGemm gemm{.in = op.in, .count = 0};
  for (const Matrix& matrix : op.matrices) {
    gemm.matrices.at(gemm.count++) = {Tiles(matrix), op.out + gemm.out_stride};
    gemm.out_stride += matrix.rows;
  }
  launch_prefill_gemm(context, gemm);
}

void project_prefill(Context& context, const ProjectGated& op) {
  launch_prefill_gemm(context, {.in = op.in,
                                .matrices = {{{Tiles(op.gate), op.out.data}, {Tiles(op.up), op.out.data}}},
                                .count = 2,
                                .store = Store::Gated,
                                .out_stride = operand_stride(op.out.width)});
}

void project_prefill(Context& context, const ProjectResidual& op) {
  if (op.matrix.shard.ranks != nullptr) return project_shard(context, op);
  launch_prefill_gemm(context, {.in = op.in,
                                .matrices = {{{Tiles(op.matrix), op.residual.values}}},
                                .store = op.overwrite ? Store::Floats : Store::AddToFloats,
                                .out_stride = op.matrix.rows});
  prefill_rms_norm(context, op.residual);
}

}  // namespace outrider::ops::cuda
