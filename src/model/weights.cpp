#include "model/weights.h"

#include "model/loader.h"

namespace outrider {

Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host) {
  const ModelConfig& config = checkpoint.config();
  Weights weights;
  Loader loader(checkpoint, options, weights.state, arena,
                {.attention = config.attention,
                 .rope = config.rope,
                 .delta = config.delta,
                 .epsilon = config.epsilon,
                 .active_experts = config.active_experts,
                 .host = options.offload ? &host : nullptr});
  weights.embedding = loader.matrix(Tensor::Embedding, 0, !config.tied_head);
  weights.head = config.tied_head ? weights.embedding : loader.matrix(Tensor::LmHead);
  weights.final_norm = loader.values(Tensor::FinalNorm);
  const int layers = static_cast<int>(config.layers.size());
  for (int layer = 0; layer < layers; ++layer) weights.layers.push_back(loader.layer(layer));
  if (options.mtp) {
    weights.mtp = {.token_norm = loader.values(Tensor::MtpTokenNorm, layers),
                   .hidden_norm = loader.values(Tensor::MtpHiddenNorm, layers),
                   .input = loader.matrix(Tensor::MtpInput, layers),
                   .layer = loader.layer(layers),
                   .final_norm = loader.values(Tensor::MtpFinalNorm, layers)};
  }
  return weights;
}

}  // namespace outrider
