// Turns the projection operators of a tree step into groups of GEMMs, and chooses the kernel for each group.
#include "ops/cuda/matmul/gemm.h"

#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"
#include "ops/cuda/operators.h"

namespace outrider::ops::cuda {
namespace {

NextWeights next_weights(Context& context, const GemmGroup& work) {
  const auto& own = work.gemms;
  context.lookahead.note_launch({own[0].weights, work.count > 1 ? own[1].weights : own[0].up});
  const MainWeights next = context.lookahead.next_weights();
  const int bytes = context.card.l2_bytes / 6 / std::max(1, next[0].tiles + next[1].tiles);
  return {next, bytes >= next[0].chunk_size ? bytes / 16 * 16 : 0};
}

}  // namespace

void launch_gemms(Context& context, const GemmGroup& work) {
  const NextWeights next = next_weights(context, work);
  if (suits_large_m(context.card, work)) return launch_large_m(context, plan_large_m(context.card, work));
  launch_small_m(context, plan_small_m(context.card, work, next));
}

void project_tree(Context& context, const Project& op, int rows) {
  GemmGroup work{.in = op.in, .rows = rows};
  int width = 0;
  for (const Matrix& matrix : op.matrices) width += matrix.rows;
  float* out = op.out;
  for (const Matrix& matrix : op.matrices) {
    work.gemms.at(work.count++) = {.weights = Tiles(matrix), .out = out, .out_stride = width};
    out += matrix.rows;
  }
  launch_gemms(context, work);
}

void project_tree(Context& context, const ProjectGated& op) {
  const Gemm gemm{Epilogue::Gated, Tiles(op.gate), Tiles(op.up), op.out.data, operand_stride(op.out.width)};
  launch_gemms(context, {.in = op.in, .rows = context.size.rows, .count = 1, .gemms = {gemm}});
}

void project_tree(Context& context, const ProjectResidual& op) {
  const Gemm gemm{op.overwrite ? Epilogue::NewResidual : Epilogue::Residual, Tiles(op.matrix)};
  launch_gemms(context, {.in = op.in, .rows = context.size.rows, .count = 1, .gemms = {gemm}, .residual = op.residual});
}

}  // namespace outrider::ops::cuda
