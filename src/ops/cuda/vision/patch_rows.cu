// The tower's operators that take each patch by itself: cutting, LayerNorm and RoPE.
#include <numbers>

#include "ops/cuda/primitives/arithmetic.cuh"
#include "ops/cuda/vision/vision.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMostPairs = 36;

__global__ void __launch_bounds__(kThreads) cut_kernel(CutPatches op) {
  const std::size_t row = block_index();
  const PatchGrid grid = op.range.grid;
  const PatchPlace place = grid.place(op.range.first + block_index());
  half* out = reinterpret_cast<half*>(op.out) + row * kPatchValues;
  for (int i = thread_index(); i < kPatchValues; i += kThreads) out[i] = patch_value(op.pixels, grid, place, i);
  const TableSample y = sample_table(place.y, grid.rows, op.side);
  const TableSample x = sample_table(place.x, grid.columns, op.side);
  for (int i = thread_index(); i < op.width; i += kThreads) {
    const auto across = [&](int at_y) {
      const float* entries = op.table + at_y * op.side * op.width + i;
      return (1 - x.share) * entries[x.low * op.width] + x.share * entries[x.high * op.width];
    };
    op.residual[row * op.width + i] = (1 - y.share) * across(y.low) + y.share * across(y.high);
  }
}

// A warp takes a row. Its second and third passes find the row in L1.
__global__ void __launch_bounds__(kThreads) layer_norm_kernel(LayerNorm op) {
  const int row = block_index() * kWarps + warp_index();
  if (row >= op.count) return;
  const float* in = op.in + static_cast<std::size_t>(row) * op.width;
  half* out = reinterpret_cast<half*>(op.out) + static_cast<std::size_t>(row) * op.width;
  const int first = 4 * lane_index();
  float sum = 0;
#pragma unroll 3
  for (int i = first; i < op.width; i += 4 * kWarp) sum = dot(at<float4>(in + i), {1, 1, 1, 1}, sum);
  const float mean = lane_sum(sum) / static_cast<float>(op.width);
  const auto centred = [&](int i) {
    const float4 x = at<float4>(in + i);
    return float4{x.x - mean, x.y - mean, x.z - mean, x.w - mean};
  };
  float squares = 0;
#pragma unroll 3
  for (int i = first; i < op.width; i += 4 * kWarp) squares = dot(centred(i), centred(i), squares);
  const float factor = inverse_rms(lane_sum(squares), op.width, op.epsilon);
#pragma unroll 3
  for (int i = first; i < op.width; i += 4 * kWarp) {
    const float4 x = scaled(centred(i), factor);
    const float4 w = at<float4>(op.weights + i);
    const float4 b = at<float4>(op.bias + i);
    at<uint2>(out + i) = {pack_halves(fmaf(x.x, w.x, b.x), fmaf(x.y, w.y, b.y)),
                          pack_halves(fmaf(x.z, w.z, b.z), fmaf(x.w, w.w, b.w))};
  }
}

// A block takes a patch, and a thread two neighbouring pairs. The queries take in the softmax's scale, for exp2().
__global__ void __launch_bounds__(kThreads) store_heads_kernel(StoreHeads op) {
  __shared__ std::array<float2, kMostPairs> turns;
  const int size = op.heads.size;
  const int quarter = size / 4;
  const int patch = op.range.first + block_index();
  if (const int pair = thread_index(); pair < size / 2) {
    const PatchPlace place = op.range.grid.place(patch);
    const float frequency = powf(kPatchRopeBase, -static_cast<float>(pair % quarter) / static_cast<float>(quarter));
    sincosf(static_cast<float>(pair < quarter ? place.y : place.x) * frequency, &turns[pair].y, &turns[pair].x);
  }
  __syncthreads();
  const int heads = 3 * op.heads.count;
  const float query_scale = std::numbers::log2e_v<float> / sqrtf(static_cast<float>(size));
  const half* in = reinterpret_cast<const half*>(op.projected) + static_cast<std::size_t>(block_index()) * heads * size;
#pragma unroll 2
  for (int i = thread_index(); i < heads * quarter; i += kThreads) {
    const int head = i / quarter;
    const int pair = i % quarter * 2;
    const float2 low = __half22float2(at<half2>(in + head * size + pair));
    const float2 high = __half22float2(at<half2>(in + head * size + pair + size / 2));
    const float scale = head < op.heads.count ? query_scale : 1;
    const bool is_value = head >= 2 * op.heads.count;
    const float2 a = is_value ? float2{1, 0} : float2{scale * turns[pair].x, scale * turns[pair].y};
    const float2 b = is_value ? float2{1, 0} : float2{scale * turns[pair + 1].x, scale * turns[pair + 1].y};
    half* out = reinterpret_cast<half*>(op.heads.data) +
                (static_cast<std::size_t>(head) * op.range.grid.count() + patch) * size + pair;
    at<Word>(out) = pack_halves(low.x * a.x - high.x * a.y, low.y * b.x - high.y * b.y);
    at<Word>(out + size / 2) = pack_halves(high.x * a.x + low.x * a.y, high.y * b.x + low.y * b.y);
  }
}

}  // namespace

void CudaVision::apply(const CutPatches& op) { launch(cut_kernel, {dim3(op.range.count), kThreads}, op); }

void CudaVision::apply(const LayerNorm& op) {
  launch(layer_norm_kernel, {dim3(ceil_div(op.count, kWarps)), kThreads}, op);
}

void CudaVision::apply(const StoreHeads& op) { launch(store_heads_kernel, {dim3(op.range.count), kThreads}, op); }

}  // namespace outrider::ops::cuda
