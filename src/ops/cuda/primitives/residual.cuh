// Writes the FP32 residual stream, fused with the RMSNorm that follows it. Rows are aligned to 16 bytes.
// In prefill a block owns a whole row, and writes the finished norm as an FP16 operand. In a tree step a block owns
// only 16 columns, so the norm is deferred: the operand gets x * weight * kDeferredNormScale, each 16 columns leave
// their sum of squares, and the next GEMM's epilogue divides by the root mean square.
#pragma once

#include "ops/cuda/primitives/arithmetic.cuh"

namespace outrider::ops::cuda {

OUTRIDER_DEVICE half* operand_row(const Operand& operand, int row) {
  return reinterpret_cast<half*>(operand.data) + row * operand_stride(operand.width);
}

// Whole warps call this in a tree step, with 16 neighbouring lanes on the 16 columns of a tile.
OUTRIDER_DEVICE void store_residual(const Residual& residual, int row, int column, float value, float norm, bool real) {
  const float squares = lane_sum<kTileRows>(value * value);
  if (!real) return;
  const int index = row * residual.normed.width + column;
  residual.values[index] = value;
  operand_row(residual.normed, row)[column] = to_half(value * norm * kDeferredNormScale);
  if (column % kTileRows == 0) residual.normed.squares[index / kTileRows] = squares;
}

// Adds up the squares that store_residual() left for a row. Whole warps call it, with 16 neighbouring lanes on a row.
OUTRIDER_DEVICE float deferred_squares(const Operand& operand, int row) {
  const int pairs = operand.width / (2 * kTileRows);
  const float2* squares = reinterpret_cast<const float2*>(operand.squares) + row * pairs;
  float sum = 0;
#pragma unroll 1
  for (int first = lane_index() % kTileRows; first < pairs; first += 4 * kTileRows) {
    std::array<float2, 4> loaded;
#pragma unroll
    for (int i = 0; i < 4; ++i) loaded[i] = first + i * kTileRows < pairs ? squares[first + i * kTileRows] : float2{};
#pragma unroll
    for (const float2 pair : loaded) sum += pair.x + pair.y;
  }
  return lane_sum<kTileRows>(sum);
}

// Gives `store` the RMSNorm of a row, four columns at a time. The number of threads decides the order of the sum.
OUTRIDER_DEVICE void rms_norm_row(const float* values, const float* norm, int width, float epsilon, auto&& store) {
  float squares = 0;
#pragma unroll 2
  for (int column = 4 * thread_index(); column < width; column += 4 * thread_count()) {
    const float4 x = at<float4>(values + column);
    squares = dot(x, x, squares);
  }
  const float factor = inverse_rms(block_sum(squares), width, epsilon);
#pragma unroll 2
  for (int column = 4 * thread_index(); column < width; column += 4 * thread_count()) {
    const float4 x = scaled(at<float4>(values + column), factor);
    const float4 w = at<float4>(norm + column);
    store(column, float4{x.x * w.x, x.y * w.y, x.z * w.z, x.w * w.w});
  }
}

OUTRIDER_DEVICE void store_operand(half* row, int column, float4 values, bool prefill) {
  at<Word>(row + (prefill ? prefill_column(column) : column)) = pack_halves(values.x, values.y);
  at<Word>(row + (prefill ? prefill_column(column + 2) : column + 2)) = pack_halves(values.z, values.w);
}

OUTRIDER_DEVICE void prefill_rms_norm_row(const Residual& residual, int row) {
  const Operand& out = residual.normed;
  rms_norm_row(residual.values + row * out.width, residual.norm, out.width, out.epsilon,
               [&](int column, float4 values) { store_operand(operand_row(out, row), column, values, true); });
}

}  // namespace outrider::ops::cuda
