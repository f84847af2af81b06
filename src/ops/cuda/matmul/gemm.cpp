// Turns the projection operators of a tree step into groups of GEMMs, and chooses the kernel for each group.
#include "ops/cuda/matmul/gemm.h"

#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/shards/exchange.h"

namespace outrider::ops::cuda {
namespace {

std::array<Tiles, 2> main_matrices(const GemmGroup& work) {
  return {work.gemms[0].weights, work.count > 1 ? work.gemms[1].weights : work.gemms[0].up};
}

MainWeights main_weights(const SmallMPlan& plan) {
  const SmallMArguments& a = plan.arguments;
  MainWeights own{main_matrices(a.work)};
  if (a.row_blocks > 1) return own;
  for (int i = 0; i < std::min(a.work.count, 2); ++i) {
    own.blocks[i] = (i + 1 < a.work.count ? a.shares[i + 1].first_block : a.gemm_blocks) - a.shares[i].first_block;
  }
  const int chunk = own.matrices[0].chunk_size;
  if (plan.half_occupancy) own.early_bytes = kStreamWarps * (a.ring.bytes / chunk * chunk);
  return own;
}

NextWeights next_weights(const Context& context, int blocks) {
  const std::array next = context.lookahead.next_weights().matrices;
  const int bytes = context.card.l2_bytes / 6 / std::max(1, next[0].tiles + next[1].tiles);
  return {next, bytes >= next[0].chunk_size ? bytes / 16 * 16 : 0, std::min(blocks, context.card.sm_count)};
}

}  // namespace

void launch_gemms(Context& context, const GemmGroup& work) {
  if (suits_large_m(context.card, work)) {
    context.lookahead.note_launch({main_matrices(work)});
    return launch_large_m(context, plan_large_m(context.card, work));
  }
  SmallMPlan plan = plan_small_m(context.card, work);
  context.lookahead.note_launch(main_weights(plan));
  plan.arguments.next = next_weights(context, plan.arguments.gemm_blocks);
  if (plan.half_occupancy) plan.arguments.next_ranges = context.lookahead.take_prefetch(context.card);
  launch_small_m(context, plan);
}

void project_tree(Context& context, const Project& op, int rows) {
  if (op.matrices.front().shard.ranks != nullptr) return project_shard(context, op, rows, false);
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
  if (op.matrix.shard.ranks != nullptr) return project_shard(context, op);
  const Gemm gemm{op.overwrite ? Epilogue::NewResidual : Epilogue::Residual, Tiles(op.matrix)};
  launch_gemms(context, {.in = op.in, .rows = context.size.rows, .count = 1, .gemms = {gemm}, .residual = op.residual});
}

}  // namespace outrider::ops::cuda
