#include "model/forward.h"

#include "model/draft/block_model.h"

namespace outrider {

Forward::Forward(const ModelConfig& config, const Weights& weights, int max_rows, int max_draws, Arena& arena)
    : device_(arena.device()),
      weights_(weights),
      epsilon_(config.epsilon),
      residual_(ops::padded_rows(max_rows), config.width, config.epsilon, arena),
      decoder_(weights.layers, ops::padded_rows(max_rows), residual_, weights.state, arena),
      logits_(arena.take<float>(static_cast<std::size_t>(ops::padded_rows(max_draws)) * config.vocabulary)) {
  if (weights.mtp) mtp_input_ = arena.take_operand(ops::padded_rows(max_rows), weights.mtp->input.columns);
}

void Forward::target(const Head& head, bool has_draws, BlockModel* draft) {
  const float* first_norm = weights_.layers.front().around_mixer.norm;
  device_.apply(ops::Embed{.table = weights_.embedding, .residual = residual_.fused(first_norm)});
  decoder_.run(weights_.layers, weights_.final_norm, [&](int layer) {
    if (draft != nullptr) draft->tap(layer, residual_.values());
  });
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
