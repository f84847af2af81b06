// The RMSNorms that have a launch of their own, with a block for each row: the LM head's, and those of prefill.
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

struct FinalNormArguments {
  const StepData* step;
  LmHead op;
  Operand out;
};

__global__ void __launch_bounds__(kNormThreads) final_norm_kernel(FinalNormArguments a) {
  const int width = a.op.head.columns;
  const bool real = block_index() < a.step->counts.rows;
  const RowData row = a.step->rows[block_index()];
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(a.op.norm), width * 4);
  pdl_wait();
  pdl_trigger();  // by now every SM has room for the next kernel
  if (!real || (row.draw < 0 && row.hidden_out == nullptr)) return;
  rms_norm_row(a.op.residual + block_index() * width, a.op.norm, width, a.op.epsilon, [&](int column, float4 h) {
    if (row.hidden_out != nullptr) at<float4>(row.hidden_out + column) = h;
    if (row.draw >= 0) store_operand(operand_row(a.out, row.draw), column, h, false);
  });
}

__global__ void __launch_bounds__(kNormThreads) prefill_norm_kernel(Residual residual) {
  pdl_wait();
  pdl_trigger();
  prefill_rms_norm_row(residual, block_index());
}

}  // namespace

void lm_head(Context& context, const LmHead& op) {
  const int draws = context.size.draws;
  const Operand normed = context.scratch_operand(Scratch::HeadInput, draws, op.head.columns);
  context.launch(final_norm_kernel, {dim3(context.size.rows), kNormThreads}, {context.step, op, normed});
  if (draws > 0) project_tree(context, Project{.in = normed, .matrices = {op.head}, .out = op.logits}, draws);
}

void prefill_rms_norm(Context& context, const Residual& residual) {
  context.launch(prefill_norm_kernel, {dim3(context.size.rows), kPrefillNormThreads}, residual);
}

}  // namespace outrider::ops::cuda
