// Flash attention in prefill. A block takes 128 queries that share a KV head, and walks through all their keys.
#include "ops/cuda/attention/attention_task.cuh"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kMaxWarps * kWarp;

constexpr int prefill_blocks(const AttentionShape& shape, int rows) {
  return ceil_div(rows * (shape.heads / shape.kv_heads), kMaxWarps * 16) * shape.kv_heads;
}

OUTRIDER_DEVICE Task find_task(const AttentionArguments& a) {
  const int kv_heads = a.op.shape.kv_heads;
  const int ratio = a.op.shape.heads / kv_heads;
  int block = static_cast<int>(gridDim.x) - 1 - block_index();  // a sequence's longest first
  int index = 0;
  while (block >= prefill_blocks(a.op.shape, a.step->sequences[index].row_count)) {
    block -= prefill_blocks(a.op.shape, a.step->sequences[index++].row_count);
  }
  const BoundSequence& sequence = a.step->sequences[index];
  const int first = block / kv_heads * kMaxWarps * 16;
  const int end = min(first + kMaxWarps * 16, sequence.row_count * ratio);
  return {.pages = sequence.pages,
          .start = sequence.start + (end - 1) / ratio,  // this step's keys are written by now
          .kv_head = block % kv_heads,
          .first_row = sequence.first_row,
          .first_position = sequence.start,
          .first_query = first,
          .end_query = end,
          .last_position = sequence.start + (end - 1) / ratio,
          .page_stride = 1};
}

// Gives the function that divides a query's sums by its total, gates them and stores them.
template <int Size>
OUTRIDER_DEVICE auto store_output(const AttentionArguments& a) {
  return [&a](const Softmax<Size, 1>& softmax, int q, int row, int head, float total) {
    const float factor = total > 0 ? 1 / total : 0;
    const int t = lane_index() % 4;
    // The gates are loaded together, so that their latencies overlap.
    std::array<float2, Size / 8> gates;
#pragma unroll
    for (float2& gate : gates) gate = {INFINITY, INFINITY};
    if (a.op.shape.gated) {
      const float* from = a.gate(row, head) + 2 * t;
#pragma unroll
      for (int n = 0; n < Size / 8; ++n) gates[n] = at<float2>(from + 8 * n);
    }
#pragma unroll
    for (int block32 = 0; block32 < Size / 32; ++block32) {
      Fragment pairs;  // in the order of prefill_column()
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float2 gate = gates[4 * block32 + n];
        const float2 open{factor * sigmoid(gate.x), factor * sigmoid(gate.y)};
        const Sums& sums = softmax.values[4 * block32 + n];
        pairs[n] = pack_halves(sums[2 * q] * open.x, sums[2 * q + 1] * open.y);
      }
      at<uint4>(operand_row(a.op.out, row) + head * Size + 32 * block32 + 8 * t) = {pairs[0], pairs[1], pairs[2],
                                                                                    pairs[3]};
    }
  };
}

template <int Size>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ AttentionArguments a) {
  const Task task = find_task(a);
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
