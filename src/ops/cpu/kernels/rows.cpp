// The kernels that pass once over a row, such as RMSNorm and the activations, and the table of all kernels.
#include "ops/attention.h"
#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/simd.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

void rms_norm(const float* x, const float* weights, float epsilon, int count, float* out) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
  const float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares)[0] / static_cast<float>(count) + epsilon);
  for (int i = 0; i < count; i += kLanes) store(out + i, load(x + i) * load(weights + i) * scale);
}

void silu_gate(const float* gate, const float* x, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, times_sigmoid(load(gate + i), load(gate + i)) * load(x + i));
}

void sigmoid_gate(const float* gate, const float* x, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, times_sigmoid(load(x + i), load(gate + i)));
}

void add_scaled(const float* x, float scale, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, multiply_add(load(x + i), splat(scale), load(out + i)));
}

void to_halves(const float* x, int count, Half* out) {
  for (int i = 0; i < count; i += kLanes) store(out + i, narrow(load(x + i)));
}

void widen_quants(const std::int8_t* quants, const Half* scales, int count, Half* out) {
  for (int i = 0; i < count; i += kLanes) {
    const Ints raised = __builtin_convertvector(load<Bytes>(quants + i) ^ 128, Ints);
    store(out + i, narrow(to_floats(raised - 128) * widen(Halves{} + scales[i / kCacheBlock])));
  }
}

float largest(const float* x, int count) {
  Floats best = splat(-__builtin_inff());
  for (int i = 0; i < count; i += kLanes) best = larger(load(x + i), best);
  return largest_lane(best)[0];
}

float exponentials(const float* x, float peak, int count, float* out) {
  // The terms are summed in runs, or a vocabulary's many small ones would vanish beside the large ones.
  constexpr int kRun = kCpuSoftmaxRun * kLanes;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Floats sum{};
    for (int i = first; i < smaller(count, first + kRun); i += kLanes) {
      const Floats term = exponential(load(x + i) - peak);
      store(out + i, term);
      sum += term;
    }
    total += sum_of_lanes(sum)[0];
  }
  return static_cast<float>(total);
}

}  // namespace

const Kernels kKernels = {
    .name = kName,
    .panel_rows = kPanelRows,
    .multiply_floats = multiply_floats,
    .multiply_quantised = multiply_quantised,
    .quantise = quantise,
    .attend_page = attend_page,
    .score_blocks = score_blocks,
    .update_strip = update_strip,
    .convolve = convolve,
    .rms_norm = rms_norm,
    .silu_gate = silu_gate,
    .sigmoid_gate = sigmoid_gate,
    .add_scaled = add_scaled,
    .to_halves = to_halves,
    .widen_quants = widen_quants,
    .largest = largest,
    .exponentials = exponentials,
};

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
