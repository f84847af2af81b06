// The copies between steps: a step's description from pinned host memory, and accepted rows within the KV cache.
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/instructions.cuh"
#include "ops/keep_paths.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 512;

struct FetchArguments {
  const StepData* from;
  StepData* to;
  StepSize size;
  int groups = 0;  // of the attention's plan
  int tasks = 0;
};

// A kernel reads pinned memory sooner than cudaMemcpyAsync() does. Each block takes one of the arrays.
__global__ void fetch_kernel(FetchArguments a) {
  const auto copy = [](void* to, const void* from, std::size_t bytes) {
#pragma unroll 4
    for (std::size_t i = threadIdx.x; i * sizeof(uint4) < bytes; i += kThreads) {
      static_cast<uint4*>(to)[i] = __ldcv(static_cast<const uint4*>(from) + i);
    }
  };
  switch (block_index()) {
    case 0:
      return copy(a.to, a.from, offsetof(StepData, sequences) + a.size.sequences * sizeof(BoundSequence));
    case 1:
      return copy(&a.to->draws, &a.from->draws, a.size.draws * sizeof(BoundDraw));
    case 2:
      return copy(&a.to->rows, &a.from->rows, a.size.rows * sizeof(RowData));
    case 3:
      return copy(&a.to->plan, &a.from->plan, offsetof(TreePlan, groups) + a.groups * sizeof(RowGroup));
    case 4:
      return copy(&a.to->plan.tasks, &a.from->plan.tasks, a.tasks * sizeof(SplitTask));
    default:
      return copy(&a.to->chains, &a.from->chains, a.size.kind == StepKind::Tree ? a.size.rows * sizeof(Chain) : 0);
  }
}

__global__ void keep_kernel(const __grid_constant__ KeepPaths op) {
  keep_word(op, op.paths[blockIdx.y], block_index() * kThreads + thread_index());
}

}  // namespace

void fetch_step(Context& context, const StepData* from_host, StepData* to) {
  context.separate();
  const TreePlan& plan = from_host->plan;
  context.launch(fetch_kernel, {6, kThreads},
                 {from_host, to, context.size, context.is_prefill() ? 0 : plan.group_count,
                  context.is_prefill() ? 0 : plan.task_count});
  context.separate();
}

void keep_paths(Context& context, const KeepPaths& op) {
  if (op.path_count == 0 || op.words() == 0) return;
  context.separate();
  context.launch(keep_kernel, {dim3(ceil_div(op.words(), kThreads), op.path_count), kThreads}, op);
  context.separate();
}

}  // namespace outrider::ops::cuda
