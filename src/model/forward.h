#pragma once

#include "model/checkpoint/config.h"
#include "model/weights.h"

namespace outrider {

class BlockModel;

// The forward passes of the target and of MTP, as operators for Device::run().
class Forward {
 public:
  Forward(const ModelConfig& config, const Weights& weights, int max_rows, int max_draws, Arena& arena);

  // `draft`, unless it is null, is given the context that it drafts from.
  void target(const Head& head, bool has_draws, BlockModel* draft);
  void mtp(const MtpWeights& mtp, const Head& head, bool has_draws);

  [[nodiscard]] float* logits() const { return logits_; }

 private:
  void lm_head(const float* norm, const Head& head, bool has_draws);

  ops::Device& device_;
  const Weights& weights_;
  float epsilon_;
  ResidualStream residual_;
  Decoder decoder_;
  float* logits_;
  ops::Operand mtp_input_;
};

}  // namespace outrider
