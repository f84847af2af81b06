// The tower's GEMM. A block takes 128 inputs by 128 outputs, and each of its four warps a quarter. Both operands pass
// through shared memory in slabs of 64 columns, as rows of 128 bytes with the 128-byte swizzle. K is never split.
#include <numbers>

#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/cuda/runtime/handles.h"
#include "ops/cuda/vision/vision.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = 128;
constexpr int kWarpSide = 64;
constexpr int kStages = 3;
constexpr int kRowBytes = kLinearColumnUnit * sizeof(half);
constexpr int kOperandBytes = kSide * kRowBytes;
constexpr int kRowsAtOnce = kThreads * 16 / kRowBytes;

// The weight row that goes to this row of shared memory. In this order a lane ends with eight neighbouring outputs.
OUTRIDER_DEVICE int weight_row(int row) { return (row & ~31) + (row & 6) * 4 + (row >> 3 & 3) * 2 + (row & 1); }

// 0.5 x (1 + tanh u) is x sigmoid(2u).
OUTRIDER_DEVICE float gelu_tanh(float x) {
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return x * sigmoid(x * fmaf(x * x, kScale * 0.044715F, kScale));
}

OUTRIDER_DEVICE float gelu_erf(float x) { return 0.5F * x * (1 + erff(x * (std::numbers::sqrt2_v<float> / 2))); }

template <LinearOutput Output>
OUTRIDER_DEVICE void store_outputs(const Linear& op, std::size_t index, std::array<float, 8> x) {
  if constexpr (Output == LinearOutput::Floats || Output == LinearOutput::AddedFloats) {
    auto* out = reinterpret_cast<float4*>(op.out) + index / 4;
    const float4 low = Output == LinearOutput::AddedFloats ? out[0] : float4{};
    const float4 high = Output == LinearOutput::AddedFloats ? out[1] : float4{};
    out[0] = {low.x + x[0], low.y + x[1], low.z + x[2], low.w + x[3]};
    out[1] = {high.x + x[4], high.y + x[5], high.z + x[6], high.w + x[7]};
  } else {
#pragma unroll
    for (float& value : x) {
      if constexpr (Output == LinearOutput::GeluTanh) value = gelu_tanh(value);
      if constexpr (Output == LinearOutput::GeluErf) value = gelu_erf(value);
    }
    reinterpret_cast<uint4*>(op.out)[index / 8] = {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]),
                                                   pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
  }
}

template <LinearOutput Output>
__global__ void __launch_bounds__(kThreads, 2) linear_kernel(Linear op) {
  const int first_output = block_index() * kSide;
  const int first_input = static_cast<int>(blockIdx.y) * kSide;
  const int slabs = op.columns / kLinearColumnUnit;
  const int own_row = thread_index() / 8;
  const int own_piece = thread_index() % 8;
  std::byte* own_place = dynamic_shared() + own_row * kRowBytes + (own_piece ^ (own_row % 8)) * 16;
  // Rows past the end repeat the last one, and their results are dropped.
  const auto request = [&](int slab, int stage) {
    const int column = slab * kLinearColumnUnit + own_piece * 8;
#pragma unroll
    for (int row = 0; row < kSide && slab < slabs; row += kRowsAtOnce) {
      std::byte* to = own_place + stage * 2 * kOperandBytes + row * kRowBytes;
      const int input = min(first_input + row + own_row, op.count - 1);
      const int output = min(first_output + weight_row(row + own_row), op.rows - 1);
      cp_async(to, reinterpret_cast<const half*>(op.in) + (input * op.columns + column));
      cp_async(to + kOperandBytes, reinterpret_cast<const half*>(op.weights) + (output * op.columns + column));
    }
    cp_async_commit();
  };
#pragma unroll
  for (int slab = 0; slab < kStages - 1; ++slab) request(slab, slab);

  const int lane = lane_index();
  const int warp_input = warp_index() / 2 * kWarpSide;
  const int warp_output = warp_index() % 2 * kWarpSide;
  const std::byte* inputs = dynamic_shared() + (warp_input + lane % 16) * kRowBytes;
  const std::byte* weights = dynamic_shared() + kOperandBytes + (warp_output + lane / 16 * 8 + lane % 8) * kRowBytes;
  std::array<std::array<Sums, kWarpSide / 8>, kWarpSide / 16> sums{};
#pragma unroll 1
  for (int slab = 0, stage = 0; slab < slabs; ++slab, stage = stage == kStages - 1 ? 0 : stage + 1) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kLinearColumnUnit / 16; ++k) {
      const std::byte* a_from = inputs + stage * 2 * kOperandBytes + ((2 * k + lane / 16) ^ (lane % 8)) * 16;
      const std::byte* b_from = weights + stage * 2 * kOperandBytes + ((2 * k + lane / 8 % 2) ^ (lane % 8)) * 16;
      std::array<Fragment, kWarpSide / 16> a;
      std::array<Fragment, kWarpSide / 16> b;
#pragma unroll
      for (int i = 0; i < kWarpSide / 16; ++i) {
        a[i] = ldmatrix(a_from + i * 16 * kRowBytes);
        b[i] = ldmatrix(b_from + i * 16 * kRowBytes);
      }
      if (k == 1) request(slab + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
#pragma unroll
      for (int m = 0; m < kWarpSide / 16; ++m) {
#pragma unroll
        for (int n = 0; n < kWarpSide / 8; ++n) mma(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

#pragma unroll
  for (int group = 0; group < kWarpSide / 32; ++group) {
    const int output = first_output + warp_output + 32 * group + lane % 4 * 8;
    if (output >= op.rows) continue;
    const auto bias = at<std::array<float, 8>>(op.bias + output);
#pragma unroll
    for (int row = 0; row < kWarpSide / 8; ++row) {
      const int input = first_input + warp_input + 8 * row + lane / 4;
      std::array<float, 8> x;
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = sums[row / 2][4 * group + i / 2][row % 2 * 2 + i % 2] + bias[i];
      if (input < op.count) store_outputs<Output>(op, static_cast<std::size_t>(input) * op.rows + output, x);
    }
  }
}

}  // namespace

void CudaVision::write_weights(std::byte* to, std::span<const std::uint16_t> from, int /*columns*/) {
  check(cudaMemcpyAsync(to, from.data(), from.size_bytes(), cudaMemcpyDefault, context_.stream));
}

void CudaVision::apply(const Linear& op) {
  using enum LinearOutput;
  const std::array kernels{linear_kernel<Plain>, linear_kernel<GeluTanh>, linear_kernel<GeluErf>, linear_kernel<Floats>,
                           linear_kernel<AddedFloats>};
  launch(kernels[static_cast<int>(op.output)],
         {dim3(ceil_div(op.rows, kSide), ceil_div(op.count, kSide)), kThreads, kStages * 2 * kOperandBytes}, op);
}

}  // namespace outrider::ops::cuda
