#include "model/forward.h"

#include <algorithm>
#include <span>

#include "model/draft/block_model.h"
#include "model/stream_residual.h"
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

std::unique_ptr<ResidualStream> make_residual(const ModelConfig& config, int rows, Arena& arena) {
  if (config.streams.count > 0) return std::make_unique<StreamResidual>(rows, config, arena);
  return std::make_unique<ResidualStream>(rows, config.width, config.epsilon, arena);
}

const Taps* taps_for(const HandOver& hand_over, BlockModel* draft) {
  return hand_over.taps(draft != nullptr ? &draft->taps() : nullptr);
}

}  // namespace

Forward::Forward(const ModelConfig& config, const Weights& weights, const ModelOptions& options, Arena& arena)
    : device_(arena.device()),
      weights_(weights),
      epsilon_(config.epsilon),
      mtp_norms_each_stream_(config.mtp_norms_each_stream),
      shard_(options.shard),
      rows_(ops::padded_rows(std::max(options.max_prefill_rows, options.max_tree_rows))),
      hand_over_(options, arena),
      residual_(make_residual(config, rows_, arena)),
      streams_(dynamic_cast<StreamResidual*>(residual_.get())),
      decoder_(all_layers(weights), rows_, *residual_, weights.state, arena),
      logits_(arena.take<float>(ops::padded_rows(options.max_draws) * logit_columns(config.vocabulary, shard_))) {
  if (weights.mtp && streams_ == nullptr) mtp_input_ = arena.take_operand(rows_, weights.mtp->input.columns);
}

void Forward::begin_target(BlockModel* draft) {
  if (shard_.embeds()) {
    const float* first_norm = weights_.layers.front().around_mixer.norm;
    device_.apply(ops::Embed{.table = weights_.embedding, .residual = residual_->fused(first_norm)});
    if (streams_ != nullptr) streams_->start();
  } else {
    hand_over_.receive(*residual_, taps_for(hand_over_, draft));
  }
  if (!weights_.ngram) return;
  run_layers(0, weights_.ngram->layer, draft);
  streams_->settle();
}

void Forward::end_target(const float* ngrams, const Head& head, bool has_draws, BlockModel* draft) {
  if (weights_.ngram) {
    ops::NgramLayer op = weights_.ngram->op;
    op.streams = streams_->settle();
    op.embedded = ngrams;
    device_.streams()->apply(op);
  }
  run_layers(weights_.ngram ? weights_.ngram->layer : 0, static_cast<int>(weights_.layers.size()), draft);
  if (!shard_.draws()) return hand_over_.send(*residual_, taps_for(hand_over_, draft));
  if (draft != nullptr) draft->cache_context();
  lm_head(weights_.final_norm, weights_.final_mixer, head, has_draws);
}

void Forward::run_layers(int first, int end, BlockModel* draft) {
  const Taps* taps = taps_for(hand_over_, draft);
  const std::span layers(weights_.layers);
  const float* next_norm = end < std::ssize(layers) ? layers[end].around_mixer.norm : weights_.final_norm;
  decoder_.run(layers.subspan(first, end - first), next_norm, [&](int layer) {
    if (taps != nullptr) taps->after_layer(shard_.first_layer + first + layer, residual_->values());
  });
}

void Forward::mtp(const MtpWeights& mtp, const Head& head, bool has_draws) {
  start_mtp(mtp);
  // Without draws, these rows matter only through their keys and values.
  if (!has_draws) return decoder_.fill_cache(mtp.layer);
  decoder_.run({&mtp.layer, 1}, mtp.final_norm);
  lm_head(mtp.final_norm, mtp.final_mixer, head, true);
}

void Forward::start_mtp(const MtpWeights& mtp) {
  if (streams_ != nullptr) {
    device_.apply(ops::Embed{.table = weights_.embedding, .residual = residual_->fused(mtp.token_norm)});
    return device_.streams()->apply(ops::MtpStreams{.embedded = residual_->values(),
                                                    .token_norm = mtp.token_norm,
                                                    .hidden_norm = mtp.hidden_norm,
                                                    .norms_each_stream = mtp_norms_each_stream_,
                                                    .matrix = mtp.input,
                                                    .streams = streams_->settle()});
  }
  device_.apply(ops::MtpInput{.table = weights_.embedding,
                              .token_norm = mtp.token_norm,
                              .hidden_norm = mtp.hidden_norm,
                              .epsilon = epsilon_,
                              .out = mtp_input_});
  const ops::Residual start = residual_->fused(mtp.layer.around_mixer.norm);
  device_.apply(ops::ProjectResidual{.in = mtp_input_, .matrix = mtp.input, .residual = start, .overwrite = true});
}

void Forward::lm_head(const float* norm, const ops::StreamMixer& mixer, const Head& head, bool has_draws) {
  if (streams_ != nullptr) {
    const ops::Operand mixed = streams_->mix(mixer);
    device_.streams()->apply(ops::StreamsHead{streams_->settle(), mixed, head.matrix, logits_});
  } else {
    device_.apply(ops::LmHead{residual_->values(), norm, epsilon_, head.matrix, logits_});
  }
  if (has_draws) device_.apply(head.sample(logits_));
}

}  // namespace outrider
