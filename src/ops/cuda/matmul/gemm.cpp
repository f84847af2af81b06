#include "ops/cuda/matmul/gemm.h"

#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"
#include "ops/cuda/operators.h"

namespace outrider::ops::cuda {
namespace {

NextWeights next_weights(Context& context, const TreeProducts& work) {
  const auto& own = work.products;
  context.lookahead.note_launch({own[0].weights, work.count > 1 ? own[1].weights : own[0].up});
  const MainWeights next = context.lookahead.next_weights();
  const int bytes = context.card.cache_bytes / 6 / std::max(1, next[0].tiles + next[1].tiles);
  return {next, bytes >= next[0].chunk_size ? bytes / 16 * 16 : 0};
}

}  // namespace

void launch_products(Context& context, const TreeProducts& work) {
  const NextWeights next = next_weights(context, work);
  if (suits_wide(context.card, work)) return launch_wide(context, plan_wide(context.card, work));
  launch_narrow(context, plan_narrow(context.card, work, next));
}

void project_tree(Context& context, const Project& op, int rows) {
  TreeProducts work{.in = op.in, .rows = rows};
  int width = 0;
  for (const Matrix& matrix : op.matrices) width += matrix.rows;
  float* out = op.out;
  for (const Matrix& matrix : op.matrices) {
    work.products.at(work.count++) = {.weights = Tiles(matrix), .out = out, .out_stride = width};
    out += matrix.rows;
  }
  launch_products(context, work);
}

void project_tree(Context& context, const ProjectGated& op) {
  const Product product{Output::Gated, Tiles(op.gate), Tiles(op.up), op.out.data, operand_stride(op.out.width)};
  launch_products(context, {.in = op.in, .rows = context.size.rows, .count = 1, .products = {product}});
}

void project_tree(Context& context, const ProjectResidual& op) {
  const Product product{op.overwrite ? Output::NewResidual : Output::Residual, Tiles(op.matrix)};
  launch_products(context,
                  {.in = op.in, .rows = context.size.rows, .count = 1, .products = {product}, .residual = op.residual});
}

}  // namespace outrider::ops::cuda
