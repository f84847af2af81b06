// The arguments that the attention kernels share. ops/attention.h gives the layout of a KV cache page.
#pragma once

#include "ops/attention.h"
#include "ops/cuda/primitives/instructions.cuh"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

struct AttentionArguments {
  const StepData* step;
  Attention op;
  int head_bytes;         // in a page
  half* queries;          // [rows, heads, head_size], after RMSNorm and RoPE
  float* split_values;    // [rows, heads, kAttentionSplits, head_size]; null in prefill, which is not split
  float2* split_weights;  // each split's largest score (base 2) and softmax denominator

  OUTRIDER_DEVICE int query_columns() const {
    return op.cache_only ? 0 : op.shape.heads * op.shape.head_size * (op.shape.gated ? 2 : 1);
  }

  OUTRIDER_DEVICE const float* projected(int row) const {
    return op.projected + row * (query_columns() + 2 * op.shape.kv_heads * op.shape.head_size);
  }

  OUTRIDER_DEVICE const float* gate(int row, int head) const {
    return projected(row) + (2 * head + 1) * op.shape.head_size;
  }

  // Heads 0 to kv_heads - 1 are the keys, and the next kv_heads are the values.
  OUTRIDER_DEVICE std::byte* cached(int page, int head) const {
    return step->counts.cache + page * op.page_bytes + op.page_offset + head * head_bytes;
  }
};

// Applies RMSNorm and RoPE, and fills `queries` and the KV cache. `layers` is that of CacheLayers.
void prepare_attention(Context& context, const AttentionArguments& arguments, int layers = 1);

// Attends for a prefill step, whose inputs have been prepared.
void attend_prefill(Context& context, const AttentionArguments& arguments);

// These two prepare and attend on Hopper, for heads of 256 with an FP16 cache. In a tree step a KV head may have at
// most 8 query heads.
void attend_prefill_pipelined(Context& context, const AttentionArguments& attention);
void attend_tree_pipelined(Context& context, const AttentionArguments& attention);

}  // namespace outrider::ops::cuda
