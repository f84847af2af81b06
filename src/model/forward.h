#pragma once

#include <cstdint>

#include "model/arena.h"
#include "model/checkpoint/config.h"
#include "model/weights.h"
#include "ops/device.h"

namespace outrider {

class BlockModel;

// A matrix that gives logits, and what its rows stand for (see ops::Sample).
struct Head {
  ops::Matrix matrix;
  int columns = 0;
  const std::int32_t* tokens = nullptr;
};

// The forward pass, as operators for Device::run(). Its buffers never move, since a device may record their addresses.
class Forward {
 public:
  Forward(const ModelConfig& config, const Weights& weights, int max_rows, int max_draws, Arena& arena);

  // `draft`, unless it is null, is given the context that it drafts from.
  void target(const Head& head, bool has_draws, BlockModel* draft);
  void mtp(const MtpWeights& mtp, const Head& head, bool has_draws);

  [[nodiscard]] float* logits() const { return logits_; }

 private:
  [[nodiscard]] ops::Residual residual(const float* next_norm) const;
  void layer(const LayerWeights& weights, const float* next_norm);
  ops::Operand mix(ops::Attention op);
  ops::Operand mix(ops::DeltaRule op);
  void feed_forward(const ops::FeedForward& weights, const float* next_norm);
  void feed_forward(ops::Experts op, const float* next_norm);
  void score(const float* norm, const Head& head, bool has_draws);

  ops::Device& device_;
  const Weights& weights_;
  float epsilon_;
  float* residual_ = nullptr;
  float* projected_ = nullptr;
  float* logits_ = nullptr;
  ops::Operand normed_;
  ops::Operand attended_;
  ops::Operand recalled_;  // from the delta rule
  ops::Operand inner_;     // of a dense FFN
  ops::Operand joined_;
};

}  // namespace outrider
