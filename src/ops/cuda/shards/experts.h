// The exchanges of routed experts that ranks share (ops/shards.h), between the kernels of ops/cuda/experts/.
#pragma once

#include "ops/cuda/runtime/context.h"
#include "ops/shards.h"

namespace outrider::ops::cuda {

struct ExpertArguments;

// Runs all of a tree step's mixture that follows the router.
void finish_expert_shard(Context& context, const Experts& op, ExpertArguments arguments);

// In prefill, one row's choice of one expert.
struct Choice {
  int expert;
  int place;  // among the expert's rows at first, then among all
  float weight;
};

// These fill in what the other ranks made of FP16 rows that lie by place: some columns of the hidden values of cut
// experts, or the results of whole experts. `choices` is [rows, active + 1].
void gather_hidden(Context& context, const Experts& op, const Choice* choices, const Operand& hidden);
void gather_results(Context& context, const Experts& op, const Choice* choices, void* results);

}  // namespace outrider::ops::cuda
