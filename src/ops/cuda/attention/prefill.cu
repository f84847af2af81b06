// Flash attention in prefill. A block takes 128 queries that share a KV head, and walks through all their keys.
#include "ops/cuda/attention/prefill.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kMaxWarps * kWarp;

template <int Size>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ AttentionArguments a) {
  const Task task = prefill_task(a, [](const BoundSequence& sequence) { return sequence.row_count; });
  pdl_wait();
  pdl_trigger();
  run_task<Size, 1>(a, task, causal(a), store_output<Size>(a));
}

}  // namespace

void attend_prefill(Context& context, const AttentionArguments& arguments) {
  const int size = arguments.op.shape.head_size;
  int blocks = 0;
  for (const BoundSequence& sequence : context.host_step->sequences) {
    blocks += prefill_blocks(arguments.op.shape, sequence.row_count);
  }
  const int shared_bytes = kStages * 2 * kKeys * size * static_cast<int>(sizeof(half));
  context.launch(size == 64 ? prefill_kernel<64> : (size == 128 ? prefill_kernel<128> : prefill_kernel<256>),
                 {dim3(blocks), kThreads, shared_bytes}, arguments);
}

}  // namespace outrider::ops::cuda
