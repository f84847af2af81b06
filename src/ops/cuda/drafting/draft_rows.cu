// The element-wise operators of block drafters: Tap, MixInput and MixResidual. The grid is rows by columns.
#include "ops/cuda/drafting/drafting.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 128;

template <class Operator>
struct Arguments {
  const StepData* step;
  Operator op;
  bool prefill;
};

OUTRIDER_DEVICE int thread_in_row() { return static_cast<int>(blockIdx.y) * kThreads + thread_index(); }

__global__ void __launch_bounds__(kThreads) tap_kernel(const __grid_constant__ Arguments<Tap> a) {
  pdl_trigger();
  const int row = block_index();
  const int column = 4 * thread_in_row();
  const bool real = row < a.step->counts.rows && column < a.op.width;
  pdl_wait();
  if (!real) return;
  const float4 values = at<float4>(a.op.residual + row * a.op.width + column);
  store_operand(operand_row(a.op.out, row) + a.op.first_column, column, scaled(values, kTapScale), a.prefill);
}

// Calls pdl_wait(), and gives conv(value_of)[row, column]. Whole warps call it.
OUTRIDER_DEVICE float mixed(const StepData& step, const RowMixer& mixer, int width, int column, auto&& value_of) {
  const int row = block_index();
  const int taps = min(mixer.taps, row - step.sequences[step.rows[row].sequence].first_row + 1);
  const float* deltas = mixer.deltas + row * mixer.delta_stride + column / mixer.group;
  const int groups = width / mixer.group;
  for (int tap = 0; tap < taps; ++tap) {
    prefetch(reinterpret_cast<const std::byte*>(mixer.base + tap * width + column - lane_index()),
             kWarp * sizeof(float));
  }
  pdl_wait();
  float sum = 0;
#pragma unroll 2
  for (int tap = 0; tap < taps; ++tap) {
    sum = fmaf(mixer.base[tap * width + column] + deltas[tap * groups], value_of(row - tap), sum);
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads) mix_input_kernel(const __grid_constant__ Arguments<MixInput> a) {
  pdl_trigger();
  const Residual& in = a.op.in;
  const int width = in.normed.width;
  const int column = thread_in_row();
  if (block_index() >= a.step->counts.rows || column >= width) return pdl_wait();
  const float norm = in.norm[column];
  const float sum = mixed(*a.step, a.op.mixer, width, column, [&](int row) {
    return in.values[row * width + column] * inverse_rms(deferred_squares(in.normed, row), width, in.normed.epsilon);
  });
  operand_row(a.op.out, block_index())[column] = to_half(sum * norm);
}

__global__ void __launch_bounds__(kThreads) mix_residual_kernel(const __grid_constant__ Arguments<MixResidual> a) {
  pdl_trigger();
  const Residual& residual = a.op.residual;
  const int width = residual.normed.width;
  const int column = thread_in_row();
  if (block_index() >= a.step->counts.rows || column >= width) return pdl_wait();
  const float norm = residual.norm[column];
  const float sum = mixed(*a.step, a.op.mixer, width, column, [&](int row) { return a.op.in[row * width + column]; });
  store_residual(residual, block_index(), column, residual.values[block_index() * width + column] + sum, norm, true);
}

template <class Operator>
void launch_rows(Context& context, void (*kernel)(Arguments<Operator>), const Operator& op, int threads_a_row) {
  context.launch(kernel, {dim3(context.size.rows, ceil_div(threads_a_row, kThreads)), kThreads, 0, Footprint::Slight},
                 {context.step, op, context.is_prefill()});
}

}  // namespace

void CudaDrafting::apply(const Tap& op) { launch_rows(context_, tap_kernel, op, op.width / 4); }
void CudaDrafting::apply(const MixInput& op) { launch_rows(context_, mix_input_kernel, op, op.out.width); }
void CudaDrafting::apply(const MixResidual& op) {
  launch_rows(context_, mix_residual_kernel, op, op.residual.normed.width);
}

}  // namespace outrider::ops::cuda
