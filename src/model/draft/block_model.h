#pragma once

#include <memory>

#include "model/draft/weights.h"

namespace outrider {

// A block drafter's two passes, as operators for Device::run().
class BlockModel {
 public:
  // Loads options.draft, and adds its layers to the target's KV pages.
  BlockModel(Weights& target, const ModelOptions& options, Arena& arena);

  [[nodiscard]] const DraftConfig& config() const { return config_; }
  // Null if it uses the target's LM head.
  [[nodiscard]] const Head* own_head() const { return weights_.head ? &*weights_.head : nullptr; }

  // The target's step calls the first after each of its layers, and then the second, which writes the draft's keys
  // and values for all of the step's rows.
  void tap(int layer, const float* residual);
  void cache_context();

  // This is a step of its own, whose sequences are blocks.
  void draft(const Head& head, float* logits);

 private:
  ops::Device& device_;
  ops::Drafting& drafting_;
  DraftConfig config_;
  ops::Matrix embedding_;
  DraftWeights weights_;
  std::unique_ptr<ResidualStream> residual_;
  Decoder decoder_;
  ops::Operand taps_;
  float* projected_;
};

}  // namespace outrider
