#include "model/forward.h"

#include <algorithm>

#include "model/draft/block_model.h"
#include "ops/shards.h"

namespace outrider {
namespace {

// A rank's own layers need not include one like MTP's.
std::vector<LayerWeights> all_layers(const Weights& weights) {
  std::vector<LayerWeights> layers = weights.layers;
  if (weights.mtp) layers.push_back(weights.mtp->layer);
  return layers;
}

// The parts of a draft head that ranks share are all of one size.
std::size_t logit_columns(int vocabulary, const Shard& shard) {
  if (!shard.cuts_tensors()) return shard.draws() ? vocabulary : 0;
  return static_cast<std::size_t>(shard.ranks) * ops::part_size(vocabulary, shard.ranks);
}

}  // namespace

Forward::Forward(const ModelConfig& config, const Weights& weights, const ModelOptions& options, Arena& arena)
    : device_(arena.device()),
      weights_(weights),
      epsilon_(config.epsilon),
      shard_(options.shard),
      rows_(ops::padded_rows(std::max(options.max_prefill_rows, options.max_tree_rows))),
      hand_over_(options, arena),
      residual_(rows_, config.width, config.epsilon, arena),
      decoder_(all_layers(weights), rows_, residual_, weights.state, arena),
      logits_(arena.take<float>(ops::padded_rows(options.max_draws) * logit_columns(config.vocabulary, shard_))) {
  if (weights.mtp) mtp_input_ = arena.take_operand(rows_, weights.mtp->input.columns);
}

void Forward::target(const Head& head, bool has_draws, BlockModel* draft) {
  const Taps* taps = hand_over_.taps(draft != nullptr ? &draft->taps() : nullptr);
  const float* first_norm = weights_.layers.front().around_mixer.norm;
  if (shard_.embeds()) {
    device_.apply(ops::Embed{.table = weights_.embedding, .residual = residual_.fused(first_norm)});
  } else {
    hand_over_.receive(residual_, taps);
  }
  decoder_.run(weights_.layers, weights_.final_norm, [&](int layer) {
    if (taps != nullptr) taps->after_layer(shard_.first_layer + layer, residual_.values());
  });
  if (!shard_.draws()) return hand_over_.send(residual_, taps);
  if (draft != nullptr) draft->cache_context();
  lm_head(weights_.final_norm, head, has_draws);
}

void Forward::mtp(const MtpWeights& mtp, const Head& head, bool has_draws) {
  device_.apply(ops::MtpInput{.table = weights_.embedding,
                              .token_norm = mtp.token_norm,
                              .hidden_norm = mtp.hidden_norm,
                              .epsilon = epsilon_,
                              .out = mtp_input_});
  const ops::Residual start = residual_.fused(mtp.layer.around_mixer.norm);
  device_.apply(ops::ProjectResidual{.in = mtp_input_, .matrix = mtp.input, .residual = start, .overwrite = true});
  // Without draws, these rows matter only through their keys and values.
  if (!has_draws) return decoder_.fill_cache(mtp.layer);
  decoder_.run({&mtp.layer, 1}, mtp.final_norm);
  lm_head(mtp.final_norm, head, true);
}

void Forward::lm_head(const float* norm, const Head& head, bool has_draws) {
  device_.apply(ops::LmHead{residual_.values(), norm, epsilon_, head.matrix, logits_});
  if (has_draws) device_.apply(head.sample(logits_));
}

}  // namespace outrider
