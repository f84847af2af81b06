#include <algorithm>

#include "model/draft/block_model.h"
#include "model/loader.h"

namespace outrider {
namespace {

const std::uint16_t* codebook(Tensor tensor, Loader& loader, Arena& arena) {
  if (!loader.table().has(tensor)) return nullptr;
  const StoredMatrices stored = loader.stored(tensor);
  const MatrixData& data = stored.pieces.front();
  auto* halves = arena.take<std::uint16_t>(static_cast<std::size_t>(data.rows) * data.columns);
  if (!arena.is_counting()) {
    arena.device().upload(reinterpret_cast<std::byte*>(halves), converted(data, WeightType::F16));
  }
  return halves;
}

void add_select(const DraftConfig& config, Loader& loader, Arena& arena, DraftWeights& weights) {
  ops::Select& select = weights.select.emplace();
  select = {.candidates = config.candidates,
            .classes = config.kind == DraftKind::DSpark ? ops::kMaxClasses : 1,
            .rank = config.rank,
            .predecessors = codebook(Tensor::Predecessors, loader, arena),
            .successors = codebook(Tensor::Successors, loader, arena),
            .successors_by_column = config.kind == DraftKind::DSpark && weights.head};
  if (loader.table().has(Tensor::Factors)) weights.features = loader.matrix(Tensor::Factors);
  if (!loader.table().has(Tensor::Confidence)) return;
  // The confidence head's first columns read the hidden state, and the others the previous token.
  std::vector<float> all = loader.table().values(Tensor::Confidence);
  all.resize(config.width + config.rank);
  const MatrixData of_state{WeightType::F32, 1, config.width, std::as_bytes(std::span(all).first(config.width))};
  weights.features = loader.stacked({StoredMatrices{.rows = 1, .pieces = {of_state}}});
  select.confidence_weights = arena.store(std::vector(all.begin() + config.width, all.end()));
  select.confidence_bias = loader.table().values(Tensor::ConfidenceBias).front();
}

}  // namespace

DraftWeights load_draft_weights(const ModelOptions& options, StateLayout& state, Arena& arena) {
  const DraftConfig& config = options.draft->config();
  const auto place = [](Tensor, int) { return Placement::Device; };
  Loader loader(*options.draft, config, options, state, arena, arena, place, options.quantise_draft);
  DraftWeights weights{.context_input = loader.matrix(Tensor::ContextInput),
                       .context_norm = loader.values(Tensor::ContextNorm),
                       .final_norm = loader.values(Tensor::FinalNorm)};
  std::vector<StoredMatrices> keys_and_values;
  std::vector<float> key_norms;
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    LayerWeights& layer = weights.layers.emplace_back(loader.layer(index));
    const ops::Attention attention = std::get<ops::Attention>(layer.mixer);
    if (index == 0) weights.context = {attention, static_cast<int>(config.layers.size())};
    layer.mixer = ops::BlockAttention{attention, config.layers[index], config.block_rows};
    for (const Tensor tensor : {Tensor::Key, Tensor::Value}) keys_and_values.push_back(loader.stored(tensor, index));
    std::ranges::copy(loader.table().values(Tensor::KeyNorm, index), std::back_inserter(key_norms));
  }
  weights.context_kv = loader.stacked(keys_and_values);
  weights.context_kv.shard.whole_rows = static_cast<int>(keys_and_values.size()) * options.draft->layout().sizes.keys;
  weights.context.first.key_norm = arena.store(key_norms);
  weights.context.first.cache_only = true;

  if (std::vector<std::int32_t> tokens = options.draft->head_tokens(); !tokens.empty()) {
    std::ranges::replace_if(tokens, [&](std::int32_t token) { return token >= options.token_count; }, -1);
    weights.head = {loader.matrix(Tensor::LmHead), static_cast<int>(tokens.size()), arena.store(tokens)};
  }
  if (config.kind != DraftKind::DFlash) add_select(config, loader, arena, weights);
  return weights;
}

}  // namespace outrider
