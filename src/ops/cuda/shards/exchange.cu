// The kernels that follow an all-gather.
#include "ops/cuda/shards/exchange.h"

#include <cstdint>

#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 256;

struct JoinArguments {
  const std::byte* parts;
  int ranks;
  int stride;
  WholeRows whole;
};

// The grid is rows by columns.
template <class Unit>
__global__ void __launch_bounds__(kThreads) join_kernel(const __grid_constant__ JoinArguments a) {
  pdl_trigger();
  const std::size_t row = block_index();
  const int offset = (static_cast<int>(blockIdx.y) * kThreads + thread_index()) * static_cast<int>(sizeof(Unit));
  const int piece = offset / a.whole.run;
  const std::byte* from = a.parts + (piece % a.ranks * gridDim.x + row) * a.stride;
  from += piece / a.ranks * a.whole.run + offset % a.whole.run;
  pdl_wait();
  if (offset >= a.whole.width) return;
  at<Unit>(static_cast<std::byte*>(a.whole.data) + row * a.whole.stride + offset) = at<Unit>(from);
}

struct AddArguments {
  const StepData* step;
  const float* parts;
  int part;
  Residual residual;
  bool overwrite;
  bool prefill;
};

// The grid is rows by columns.
__global__ void __launch_bounds__(kThreads) add_kernel(const __grid_constant__ AddArguments a) {
  pdl_trigger();
  const int row = block_index();
  const int width = a.residual.normed.width;
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_index();
  if (row >= a.step->counts.rows || column >= width) return pdl_wait();  // a width is whole warps
  const float norm = a.prefill ? 0 : __ldg(a.residual.norm + column);
  const float* from = a.parts + (column / a.part * gridDim.x + row) * a.part + column % a.part;
  float* value = a.residual.values + row * width + column;
  pdl_wait();
  if (a.prefill) {
    *value = a.overwrite ? *from : *value + *from;
  } else {
    store_residual(a.residual, row, column, (a.overwrite ? 0 : *value) + *from, norm, true);
  }
}

}  // namespace

void join_parts(Context& context, const Parts& parts, const WholeRows& whole) {
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(whole.data) | whole.stride | whole.width | whole.run) % sizeof(uint4) == 0;
  const int units = whole.width / static_cast<int>(aligned ? sizeof(uint4) : sizeof(Word));
  context.launch(aligned ? join_kernel<uint4> : join_kernel<Word>,
                 {dim3(parts.rows, ceil_div(units, kThreads)), kThreads, 0, Footprint::Slight},
                 {parts.data, parts.count, parts.stride, whole});
}

void add_parts(Context& context, const Parts& parts, const Residual& residual, bool overwrite) {
  context.launch(add_kernel,
                 {dim3(parts.rows, ceil_div(residual.normed.width, kThreads)), kThreads, 0, Footprint::Slight},
                 {context.step, reinterpret_cast<const float*>(parts.data),
                  parts.stride / static_cast<int>(sizeof(float)), residual, overwrite, context.is_prefill()});
}

}  // namespace outrider::ops::cuda
