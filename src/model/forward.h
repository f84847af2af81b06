#pragma once

#include <memory>

#include "model/checkpoint/config.h"
#include "model/shards/hand_over.h"
#include "model/weights.h"

namespace outrider {

class BlockModel;
class StreamResidual;

// The forward passes of the target and of MTP, as operators for Device::run().
class Forward {
 public:
  Forward(const ModelConfig& config, const Weights& weights, const ModelOptions& options, Arena& arena);

  // The target's pass is these two in turn. The second begins at the n-gram layer, if there is one, and may then be a
  // step of its own; `ngrams` are that layer's embeddings. `draft`, unless it is null, is given the context that it
  // drafts from.
  void begin_target(BlockModel* draft);
  void end_target(const float* ngrams, const Head& head, bool has_draws, BlockModel* draft);
  void mtp(const MtpWeights& mtp, const Head& head, bool has_draws);

  HandOver& hand_over() { return hand_over_; }
  [[nodiscard]] float* logits() const { return logits_; }

 private:
  void run_layers(int first, int end, BlockModel* draft);
  void start_mtp(const MtpWeights& mtp);
  void lm_head(const float* norm, const ops::StreamMixer& mixer, const Head& head, bool has_draws);

  ops::Device& device_;
  const Weights& weights_;
  float epsilon_;
  bool mtp_norms_each_stream_;
  Shard shard_;
  int rows_;
  HandOver hand_over_;
  std::unique_ptr<ResidualStream> residual_;
  StreamResidual* streams_;  // the same, if the model has several streams; else null
  Decoder decoder_;
  float* logits_;
  ops::Operand mtp_input_;
};

}  // namespace outrider
