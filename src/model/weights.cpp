#include "model/weights.h"

#include <algorithm>

#include "model/loader.h"
#include "model/streamed_weights.h"

namespace outrider {
namespace {

NgramWeights load_ngram(Loader& loader, const ModelConfig& config, int first_layer, StateLayout& state) {
  const int layer = config.ngram.layer;
  ops::NgramLayer op{.streams = {.count = config.streams.count, .width = config.width},
                     .key = loader.matrix(Tensor::NgramKey, layer),
                     .value = loader.matrix(Tensor::NgramValue, layer),
                     .key_norm = loader.values(Tensor::NgramKeyNorm, layer),
                     .query_norm = loader.values(Tensor::NgramQueryNorm, layer),
                     .convolution_norm = loader.values(Tensor::NgramConvNorm, layer),
                     .convolution = loader.values(Tensor::NgramConvolution, layer),
                     .taps = config.ngram.kernel,
                     .dilation = config.ngram.size};
  op.state_offset = state.add({.bytes = {.state = op.state_bytes()}}).state;
  return {layer - first_layer, op, loader.table().ngram_table(layer)};
}

}  // namespace

Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host) {
  const ModelConfig& config = checkpoint.config();
  // A step reads only a few rows of the embedding, unless it is the LM head too.
  const auto place = [&](Tensor tensor, int layer) {
    const bool is_target = layer < std::ssize(config.layers);
    if (options.stream && is_target && StreamedWeights::takes(tensor)) return Placement::Streamed;
    const bool is_sparse = tensor == Tensor::Embedding && !config.tied_head;
    const bool spares = (options.offload || options.stream) && options.offload_embedding;
    return spares && is_sparse ? Placement::Host : Placement::Device;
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
  if (shard.draws()) {
    weights.final_mixer = loader.stream_mixer(weights.final_norm, Tensor::FinalStreamDown, Tensor::FinalStreamUp, 0);
  }
  if (config.ngram.layer >= shard.first_layer && config.ngram.layer < end) {
    weights.ngram = load_ngram(loader, config, shard.first_layer, weights.state);
  }
  if (options.mtp && shard.draws()) {
    weights.mtp = {.token_norm = loader.values(Tensor::MtpTokenNorm, layers),
                   .hidden_norm = loader.values(Tensor::MtpHiddenNorm, layers),
                   .input = loader.matrix(Tensor::MtpInput, layers),
                   .layer = loader.layer(layers),
                   .final_norm = loader.values(Tensor::MtpFinalNorm, layers)};
    weights.mtp->final_mixer =
        loader.stream_mixer(weights.mtp->final_norm, Tensor::MtpFinalStreamDown, Tensor::MtpFinalStreamUp, layers);
  }
  return weights;
}

}  // namespace outrider
