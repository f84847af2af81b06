#include "model/weights.h"

#include "model/loader.h"

namespace outrider {

Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host) {
  const ModelConfig& config = checkpoint.config();
  // A step reads only a few rows of the embedding, unless it is the LM head too, and only a few experts.
  const auto place = [&](Tensor tensor, int /*layer*/) {
    const bool is_expert = tensor == Tensor::ExpertGate || tensor == Tensor::ExpertUp || tensor == Tensor::ExpertDown;
    const bool is_sparse = is_expert || (tensor == Tensor::Embedding && !config.tied_head);
    return options.offload && is_sparse ? Placement::Host : Placement::Device;
  };
  Weights weights;
  Loader loader(checkpoint, config, options, weights.state, arena, host, place);
  weights.embedding = loader.matrix(Tensor::Embedding);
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
