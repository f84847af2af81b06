#include "model/weights.h"

#include <algorithm>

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
  const Shard& shard = options.shard;
  if (shard.embeds() || (shard.draws() && (config.tied_head || options.mtp || options.draft != nullptr))) {
    weights.embedding = loader.matrix(Tensor::Embedding);
  }
  if (shard.draws()) weights.head = config.tied_head ? weights.embedding : loader.matrix(Tensor::LmHead);
  const int layers = static_cast<int>(config.layers.size());
  const int end = std::min(shard.end_layer, layers);
  weights.final_norm = shard.draws() ? loader.values(Tensor::FinalNorm) : loader.values(Tensor::MixerNorm, end);
  for (int layer = shard.first_layer; layer < end; ++layer) weights.layers.push_back(loader.layer(layer));
  if (options.mtp && shard.draws()) {
    weights.mtp = {.token_norm = loader.values(Tensor::MtpTokenNorm, layers),
                   .hidden_norm = loader.values(Tensor::MtpHiddenNorm, layers),
                   .input = loader.matrix(Tensor::MtpInput, layers),
                   .layer = loader.layer(layers),
                   .final_norm = loader.values(Tensor::MtpFinalNorm, layers)};
  }
  return weights;
}

}  // namespace outrider
