// The launchers behind the CUDA device, one for each operator and kind of step.
#pragma once

#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/device.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

class ExpertCache;

// Lays `rows` rows in the file's format, already on the GPU, into the tiles from `first_tile` of the whole stack.
void repack(Context& context, const Matrix& to, int first_tile, const std::byte* from, int rows);
void fetch_step(Context& context, const StepData* from_host, StepData* to);
void keep_paths(Context& context, const KeepPaths& op);

void embed(Context& context, const Embed& op);
void mtp_input(Context& context, const MtpInput& op);
void lm_head(Context& context, const LmHead& op);
void attend(Context& context, const Attention& op);
void sample(Context& context, const Sample& op);

void project_tree(Context& context, const Project& op, int rows);
void project_tree(Context& context, const ProjectGated& op);
void project_tree(Context& context, const ProjectResidual& op);
void delta_rule_tree(Context& context, const DeltaRule& op);
void experts_tree(Context& context, const Experts& op, ExpertCache& cache);

void project_prefill(Context& context, const Project& op);
void project_prefill(Context& context, const ProjectGated& op);
void project_prefill(Context& context, const ProjectResidual& op);
void delta_rule_prefill(Context& context, const DeltaRule& op);
void experts_prefill(Context& context, const Experts& op, ExpertCache& cache);

void prefill_rms_norm(Context& context, const Residual& residual);

}  // namespace outrider::ops::cuda
