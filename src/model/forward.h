#pragma once

#include "model/checkpoint/config.h"
#include "model/shards/hand_over.h"
#include "model/weights.h"

namespace outrider {

class BlockModel;

// The forward passes of the target and of MTP, as operators for Device::run().
class Forward {
 public:
  Forward(const ModelConfig& config, const Weights& weights, const ModelOptions& options, Arena& arena);

  // `draft`, unless it is null, is given the context that it drafts from.
  void target(const Head& head, bool has_draws, BlockModel* draft);
  void mtp(const MtpWeights& mtp, const Head& head, bool has_draws);

  HandOver& hand_over() { return hand_over_; }
  [[nodiscard]] float* logits() const { return logits_; }

 private:
  void lm_head(const float* norm, const Head& head, bool has_draws);

  ops::Device& device_;
  const Weights& weights_;
  float epsilon_;
  Shard shard_;
  int rows_;
  HandOver hand_over_;
  ResidualStream residual_;
  Decoder decoder_;
  float* logits_;
  ops::Operand mtp_input_;
};

}  // namespace outrider
