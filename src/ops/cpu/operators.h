// The operators that have a file of their own, and the memory that each keeps between steps.
#pragma once

#include <vector>

#include "ops/cpu/context.h"
#include "ops/device.h"
#include "ops/drafting.h"

namespace outrider::ops::cpu {

struct AttentionScratch {
  Scratch<float> queries;
  Scratch<float> partials;
  // RoPE's cosines and sines for each row. They serve every layer, and are cleared at each step.
  std::vector<float> rope;
  const float* rope_frequencies = nullptr;
};
// What sparse attention lets each row see.
struct ChosenKeys {
  RowsOf<int> indices;  // in the KV cache, in the order of their positions
  int* counts = nullptr;
  int extra_columns = 0;  // of Attention::projected
};
void attend(Context& context, const Attention& op, AttentionScratch& scratch, const BlockMask& mask = {},
            const ChosenKeys* chosen = nullptr);

DeltaBytes delta_rule_bytes(const DeltaShape& shape);
void run_delta_rule(Context& context, const DeltaRule& op, Scratch<float>& scratch);

struct ExpertScratch {
  Scratch<float> values;
  Scratch<InputBlock> shared_blocks;
  Scratch<InputBlock> routed_blocks;
};
void run_experts(Context& context, const Experts& op, ExpertScratch& scratch);

std::vector<Drawn> sample(Context& context, const Sample& op);
// Makes one draw from `logits`, in place of the operator's own.
Drawn make_draw(const Kernels& kernels, const Sample& op, const BoundDraw& draw, const float* logits);

}  // namespace outrider::ops::cpu
