// How prefill's attention deals queries out to blocks, 128 that share a KV head to each, and stores their results.
#pragma once

#include "ops/cuda/attention/attention_task.cuh"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {

constexpr int prefill_blocks(const AttentionShape& shape, int rows) {
  return ceil_div(rows * (shape.heads / shape.kv_heads), kMaxWarps * 16) * shape.kv_heads;
}

// rows_of(sequence) says how many of its first rows the launch takes.
OUTRIDER_DEVICE Task prefill_task(const AttentionArguments& a, auto&& rows_of) {
  const int kv_heads = a.op.shape.kv_heads;
  const int ratio = a.op.shape.heads / kv_heads;
  int block = static_cast<int>(gridDim.x) - 1 - block_index();  // a sequence's longest first
  int index = 0;
  while (block >= prefill_blocks(a.op.shape, rows_of(a.step->sequences[index]))) {
    block -= prefill_blocks(a.op.shape, rows_of(a.step->sequences[index++]));
  }
  const BoundSequence& sequence = a.step->sequences[index];
  const int first = block / kv_heads * kMaxWarps * 16;
  const int end = min(first + kMaxWarps * 16, rows_of(sequence) * ratio);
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
OUTRIDER_DEVICE auto store_output(const auto& a) {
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

}  // namespace outrider::ops::cuda
