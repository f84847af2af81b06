#include "ops/cuda/matmul/gemm.h"

#include <bit>

#include "ops/cuda/matmul/large_m.h"
#include "ops/cuda/matmul/small_m.h"
#include "ops/cuda/operators.h"

namespace outrider::ops::cuda {
namespace {

// The narrow schedule has its way with the slices, and the wide one gets as many parts as it needs to fill the card.
// Experts in host memory change neither.
SumOrders sum_orders(Card card, TreeProducts work) {
  card.multiprocessors += card.set_aside;
  work.count -= work.ends_in_guess ? 1 : 0;
  SumOrders orders = narrow_slices(card, work);
  const int parts = wide_parts(card, work);
  for (int i = 0; i < work.count; ++i) {
    const auto chunks = static_cast<unsigned>(work.products[i].weights.chunks);
    orders[i].parts = std::min({parts, orders[i].slices, static_cast<int>(std::bit_floor(chunks))});
  }
  if (work.ends_in_guess) orders[work.count].slices = orders[0].slices;
  return orders;
}

NextWeights next_weights(Context& context, const TreeProducts& work) {
  const auto& own = work.products;
  const MainWeights next = context.weights_after({own[0].weights, work.count > 1 ? own[1].weights : own[0].up});
  const int bytes = context.card.cache_bytes / 6 / std::max(1, next[0].tiles + next[1].tiles);
  return {next, bytes >= next[0].chunk_size ? bytes / 16 * 16 : 0};
}

}  // namespace

void launch_products(Context& context, const TreeProducts& work) {
  const SumOrders orders = sum_orders(context.card, work);
  const NextWeights next = next_weights(context, work);
  if (suits_wide(context.card, work)) return launch_wide(context, plan_wide(context, work, orders));
  launch_narrow(context, plan_narrow(context, work, orders, next));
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
