// The dense products of a matrix that ranks share, and the exchanges around them.
#include <array>
#include <cstddef>
#include <vector>

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/matmul/prefill_gemm.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/shards/exchange.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kHalfBytes = 2;
constexpr int kFloatBytes = sizeof(float);

Gather in_place(void* row, int bytes, const Collectives& ranks) {
  auto* whole = static_cast<std::byte*>(row);
  const std::size_t part = bytes / ranks.ranks();
  return {whole, whole + ranks.rank() * part, part};
}

Operand whole_input(Context& context, const Operand& in, const Matrix& matrix) {
  if (in.width == matrix.columns) return in;
  return gather_operand(context, *matrix.shard.ranks, in, context.size.rows, matrix.columns, matrix.shard.input_runs);
}

void multiply(Context& context, const Operand& in, const Matrix& matrix, int rows, bool prefill, float* out,
              int stride) {
  if (prefill)
    return launch_prefill_gemm(context, {.in = in, .matrices = {{{Tiles(matrix), out}}}, .out_stride = stride});
  const Gemm gemm{.weights = Tiles(matrix), .out = out, .out_stride = stride};
  launch_gemms(context, {.in = in, .rows = rows, .count = 1, .gemms = {gemm}});
}

Parts gathered_product(Context& context, const Operand& in, const Matrix& matrix, int rows, bool prefill) {
  const int part = part_size(matrix.shard.whole_rows, matrix.shard.ranks->ranks());
  const Parts parts(context, *matrix.shard.ranks, rows, part * kFloatBytes);
  multiply(context, in, matrix, rows, prefill, parts.own<float>(), part);
  parts.gather();
  return parts;
}

bool gathers_in_place(const Matrix& matrix, int rows, bool prefill) {
  return rows == 1 && !prefill && matrix.shard.whole_rows % (kShardUnit * matrix.shard.ranks->ranks()) == 0;
}

}  // namespace

Operand gather_operand(Context& context, Collectives& ranks, const Operand& in, int rows, int width, int runs) {
  // The last rank's part may end in padding, which is zero.
  const Operand whole{.data = context.scratch_operand(Scratch::Gathered, rows, in.width * ranks.ranks()).data,
                      .width = width};
  const int run = in.width / runs * kHalfBytes;
  if (rows == 1) {
    const std::size_t bytes = run;
    std::vector<Gather> gathers(runs);
    for (int i = 0; i < runs; ++i) gathers[i] = {whole.data + i * bytes * ranks.ranks(), in.data + i * bytes, bytes};
    ranks.all_gather_each(gathers);
    return whole;
  }
  const Parts parts(context, ranks, rows, operand_stride(in.width) * kHalfBytes);
  parts.gather(in.data);
  join_parts(context, parts, {whole.data, operand_stride(width) * kHalfBytes, width * kHalfBytes, run});
  return whole;
}

Residual own_columns(const Residual& residual, const Collectives& ranks) {
  const std::ptrdiff_t first = std::ptrdiff_t{residual.normed.width} / ranks.ranks() * ranks.rank();
  Residual own = residual;
  own.values += first;
  own.normed.data += first * kHalfBytes;
  own.normed.squares += first / kTileRows;
  own.norm += first;
  return own;
}

void gather_in_place(const Residual& residual, Collectives& ranks) {
  const int width = residual.normed.width;
  ranks.all_gather_each(std::array{in_place(residual.values, width * kFloatBytes, ranks),
                                   in_place(residual.normed.data, width * kHalfBytes, ranks),
                                   in_place(residual.normed.squares, width / kTileRows * kFloatBytes, ranks)});
}

void gather_in_place(float* row, int width, Collectives& ranks) {
  ranks.all_gather_each(std::array{in_place(row, width * kFloatBytes, ranks)});
}

void project_shard(Context& context, const Project& op, int rows, bool prefill) {
  const Matrix& matrix = op.matrices.front();
  const int width = matrix.shard.whole_rows;
  const Operand in = whole_input(context, op.in, matrix);
  if (gathers_in_place(matrix, rows, prefill)) {
    multiply(context, in, matrix, rows, prefill, op.out + first_output(matrix, matrix.shard.ranks), width);
    return gather_in_place(op.out, width, *matrix.shard.ranks);
  }
  const Parts parts = gathered_product(context, in, matrix, rows, prefill);
  join_parts(context, parts, {op.out, width * kFloatBytes, width * kFloatBytes, parts.stride});
}

void project_shard(Context& context, const ProjectResidual& op) {
  const bool prefill = context.is_prefill();
  const Operand in = whole_input(context, op.in, op.matrix);
  if (gathers_in_place(op.matrix, context.size.rows, prefill)) {
    Collectives& ranks = *op.matrix.shard.ranks;
    const Gemm gemm{op.overwrite ? Epilogue::NewResidual : Epilogue::Residual, Tiles(op.matrix)};
    launch_gemms(context,
                 {.in = in, .rows = 1, .count = 1, .gemms = {gemm}, .residual = own_columns(op.residual, ranks)});
    return gather_in_place(op.residual, ranks);
  }
  add_parts(context, gathered_product(context, in, op.matrix, context.size.rows, prefill), op.residual, op.overwrite);
  if (prefill) prefill_rms_norm(context, op.residual);
}

}  // namespace outrider::ops::cuda
