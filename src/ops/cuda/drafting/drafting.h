// The GPU's operators for block drafters (ops/drafting.h). Each is defined beside its kernels.
#pragma once

#include "ops/cuda/runtime/context.h"
#include "ops/drafting.h"

namespace outrider::ops::cuda {

class CudaDrafting final : public Drafting {
 public:
  explicit CudaDrafting(Context& context) : context_(context) {}

  void apply(const Tap& op) override;
  void apply(const CacheLayers& op) override;
  void apply(const BlockAttention& op) override;
  void apply(const MixInput& op) override;
  void apply(const MixResidual& op) override;
  void apply(const Select& op) override;

 private:
  Context& context_;
};

}  // namespace outrider::ops::cuda
