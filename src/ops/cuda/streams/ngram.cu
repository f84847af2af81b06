// The n-gram layer, in four launches for either kind of step: its embeddings become an operand, a GEMM gives their keys
// and value, each stream takes the gated value, and the convolution follows.
#include <algorithm>
#include <array>

#include "ops/cuda/operators.h"
#include "ops/cuda/streams/streams.h"
#include "ops/cuda/streams/update.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kPrefillNormThreads;
constexpr int kConvolvedColumns = 4 * kWarp;  // of a block

struct NgramArguments {
  const StepData* step;
  NgramLayer op;
  Operand embedded;
  float* projected;  // [rows, keys | value]; Y then replaces the keys
  bool prefill;
  int snapshot_count;
  std::array<BoundSnapshot, kMaxStepSnapshots> snapshots;
};

OUTRIDER_DEVICE float* projected_row(const NgramArguments& a, int row) {
  return a.projected + static_cast<std::size_t>(row) * (a.op.key.rows + a.op.value.rows);
}

// The grid is rows by columns. A thread makes one load, since the embeddings may have to cross the bus.
__global__ void __launch_bounds__(kThreads) take_embeddings_kernel(const __grid_constant__ NgramArguments a) {
  pdl_wait();
  pdl_trigger();
  const int row = block_index();
  const int column = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (row >= a.step->counts.rows || column >= a.embedded.width) return;
  const float4 values = __ldcv(&at<float4>(a.op.embedded + row * a.embedded.width + column));
  store_operand(operand_row(a.embedded, row), column, values, a.prefill);
}

// The grid is rows by streams.
__global__ void __launch_bounds__(kThreads) gate_value_kernel(const __grid_constant__ NgramArguments a) {
  pdl_wait();
  pdl_trigger();
  const int row = block_index();
  if (row >= a.step->counts.rows) return;
  const NgramLayer& op = a.op;
  const int width = op.streams.width;
  const int first = static_cast<int>(blockIdx.y) * width;
  float* residual = op.streams.at(row) + first;
  float* keys = projected_row(a, row) + first;
  const float* values = projected_row(a, row) + op.key.rows;
  float key_squares = 0;
  float query_squares = 0;
  float value_squares = 0;
  float product = 0;
#pragma unroll 3
  for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
    const float4 key = at<float4>(keys + column);
    const float4 query = at<float4>(residual + column);
    const float4 value = at<float4>(values + column);
    key_squares = dot(key, key, key_squares);
    query_squares = dot(query, query, query_squares);
    value_squares = dot(value, value, value_squares);
    product = dot(times(key, at<float4>(op.key_norm + first + column)),
                  times(query, at<float4>(op.query_norm + first + column)), product);
  }
  const auto factor_of = [&](float squares) { return inverse_rms(squares, width, op.streams.epsilon); };
  float score = block_sum(product) / sqrtf(static_cast<float>(width));
  score *= factor_of(block_sum(key_squares));
  score *= factor_of(block_sum(query_squares));
  const float gate = sigmoid(score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), kLeastNgramScore)), score));
  const float factor = gate * factor_of(gate * gate * block_sum(value_squares));
  for (int column = 4 * thread_index(); column < width; column += 4 * kThreads) {
    const float4 value = at<float4>(values + column);
    const float4 norm = at<float4>(op.convolution_norm + first + column);
    at<float4>(residual + column) = updated(at<float4>(residual + column), gate, value);
    at<float4>(keys + column) = times(scaled(value, factor), norm);
  }
}

// The grid is columns by sequences, and a warp takes a row at a time. No other block touches those columns of the
// state.
__global__ void __launch_bounds__(kMaxTreeRows* kWarp) convolve_kernel(const __grid_constant__ NgramArguments a) {
  pdl_wait();
  pdl_trigger();
  const int index = static_cast<int>(blockIdx.y);
  if (index >= a.step->counts.sequences) return;
  const NgramLayer& op = a.op;
  const BoundSequence& sequence = a.step->sequences[index];
  const RowData* rows = &a.step->rows[sequence.first_row];
  const int start = sequence.start;
  const int warp = warp_index();
  const int column = block_index() * kConvolvedColumns + 4 * lane_index();
  const int row_count = column < op.key.rows ? sequence.row_count : 0;
  const auto in_state = [&](std::byte* state, std::size_t offset) -> float4& {
    return at<float4>(state + offset + column * sizeof(float));
  };
  const auto own = [&](int row) -> float4& { return at<float4>(projected_row(a, sequence.first_row + row) + column); };

  const int replayed = row_count > 0 ? sequence.replay_count : 0;
  if (warp < replayed && warp >= replayed - op.reach()) {
    in_state(sequence.state, op.history_at(start - replayed + warp)) =
        in_state(sequence.state, op.tree_row_at(sequence.replay[warp]));
  }
  __syncthreads();

  for (int row = warp; row < row_count; row += kMaxTreeRows) {
    const int position = rows[row].position;
    auto& residual = at<float4>(op.streams.at(sequence.first_row + row) + column);
    const float4 old = residual;
    float4 sum{};
#pragma unroll 4
    for (int tap = 0; tap < op.taps; ++tap) {
      const int distance = (op.taps - 1 - tap) * op.dilation;
      const bool in_step = distance <= position - start;
      int earlier = a.prefill ? row - distance : row;
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a row's number.
      for (int i = 0; !a.prefill && in_step && i < distance; ++i) earlier = rows[earlier].earlier[0];
      const float4* from =
          in_step ? &own(earlier) : &in_state(sequence.state, op.history_at(max(position - distance, 0)));
      const float4 y = distance <= position ? *from : float4{};
      const float* weights = op.convolution + column * op.taps + tap;
      sum = {fmaf(weights[0], y.x, sum.x), fmaf(weights[op.taps], y.y, sum.y), fmaf(weights[2 * op.taps], y.z, sum.z),
             fmaf(weights[3 * op.taps], y.w, sum.w)};
    }
    residual = {old.x + silu(sum.x), old.y + silu(sum.y), old.z + silu(sum.z), old.w + silu(sum.w)};
    if (!a.prefill) in_state(sequence.state, op.tree_row_at(row)) = own(row);
  }
  if (!a.prefill) return;
  __syncthreads();

  const auto keep_history = [&](int end, std::byte* state) {
    for (int row = max(0, end - op.reach()) + warp; row < min(end, row_count); row += kMaxTreeRows) {
      in_state(state, op.history_at(start + row)) = own(row);
    }
  };
  keep_history(row_count, sequence.state);
  for (int i = 0; i < a.snapshot_count; ++i) {
    if (a.snapshots[i].sequence == index) keep_history(a.snapshots[i].rows, a.snapshots[i].state);
  }
}

}  // namespace

void CudaStreams::apply(const NgramLayer& op) {
  const int rows = context_.size.rows;
  const std::size_t projected_values = static_cast<std::size_t>(rows) * (op.key.rows + op.value.rows);
  NgramArguments a{.step = context_.step,
                   .op = op,
                   .embedded = context_.scratch_operand(Scratch::StreamHalves, rows, op.key.columns),
                   .projected = context_.scratch<float>(Scratch::StreamFloats, projected_values),
                   .prefill = context_.is_prefill()};
  if (a.prefill) {
    a.snapshot_count = static_cast<int>(context_.host_step->snapshots.size());
    std::ranges::copy(context_.host_step->snapshots, a.snapshots.begin());
  }
  context_.launch(take_embeddings_kernel, {dim3(rows, ceil_div(op.key.columns, 4 * kThreads)), kThreads}, a);
  const Project project{a.embedded, {op.key, op.value}, a.projected};
  a.prefill ? project_prefill(context_, project) : project_tree(context_, project, rows);
  context_.launch(gate_value_kernel, {dim3(rows, op.streams.count), kThreads}, a);
  context_.launch(convolve_kernel,
                  {dim3(ceil_div(op.key.rows, kConvolvedColumns), context_.size.sequences), kMaxTreeRows * kWarp}, a);
}

}  // namespace outrider::ops::cuda
