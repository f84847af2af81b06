// The CPU's operators for block drafters (ops/drafting.h).
#pragma once

#include <vector>

#include "ops/cpu/operators.h"
#include "ops/drafting.h"

namespace outrider::ops::cpu {

class CpuDrafting final : public Drafting {
 public:
  CpuDrafting(Context& context, AttentionScratch& attention, std::vector<Drawn>& drawn)
      : context_(context), attention_(attention), drawn_(drawn) {}

  void apply(const Tap& op) override;
  void apply(const CacheLayers& op) override;
  void apply(const BlockAttention& op) override;
  void apply(const MixInput& op) override;
  void apply(const MixResidual& op) override;
  void apply(const Select& op) override;

 private:
  Context& context_;
  AttentionScratch& attention_;
  std::vector<Drawn>& drawn_;
  Scratch<float> layer_;
};

}  // namespace outrider::ops::cpu
