#include "model/forward.h"

#include <algorithm>

#include "model/draft/block_model.h"

namespace outrider {
namespace {

int widest_projection(const Weights& weights) {
  int widest = 0;
  for (const LayerWeights& layer : weights.layers) {
    int width = 0;
    for (const ops::Matrix& matrix : layer.mixer_in) width += matrix.rows;
    widest = std::max(widest, width);
  }
  return widest;
}

}  // namespace

Forward::Forward(const ModelConfig& config, const Weights& weights, int max_rows, int max_draws, Arena& arena)
    : device_(arena.device()), weights_(weights), epsilon_(config.epsilon) {
  const int rows = ops::padded_rows(max_rows);
  residual_ = arena.take<float>(static_cast<std::size_t>(rows) * config.width);
  projected_ = arena.take<float>(static_cast<std::size_t>(rows) * widest_projection(weights));
  logits_ = arena.take<float>(static_cast<std::size_t>(ops::padded_rows(max_draws)) * config.vocabulary);
  normed_ = arena.take_operand(rows, config.width);
  normed_.squares = reinterpret_cast<float*>(arena.take<std::byte>(device_.squares_bytes(config.width)));
  normed_.epsilon = config.epsilon;
  attended_ = arena.take_operand(rows, config.attention.heads * config.attention.head_size);
  if (config.is_hybrid()) recalled_ = arena.take_operand(rows, config.delta.value_heads * ops::kDeltaHeadSize);
  if (config.experts == 0) inner_ = arena.take_operand(rows, config.feed_forward);
  if (weights.mtp) joined_ = arena.take_operand(rows, 2 * config.width);
}

void Forward::target(const Head& head, bool has_draws, BlockModel* draft) {
  const std::vector<LayerWeights>& layers = weights_.layers;
  device_.apply(ops::Embed{.table = weights_.embedding, .residual = residual(layers.front().mixer_norm)});
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layer(layers[i], i + 1 < layers.size() ? layers[i + 1].mixer_norm : weights_.final_norm);
    if (draft != nullptr) draft->tap(static_cast<int>(i), residual_);
  }
  if (draft != nullptr) draft->cache_context();
  score(weights_.final_norm, head, has_draws);
}

void Forward::mtp(const MtpWeights& mtp, const Head& head, bool has_draws) {
  device_.apply(ops::MtpInput{.table = weights_.embedding,
                              .token_norm = mtp.token_norm,
                              .hidden_norm = mtp.hidden_norm,
                              .epsilon = epsilon_,
                              .out = joined_});
  device_.apply(ops::ProjectResidual{
      .in = joined_, .matrix = mtp.join, .residual = residual(mtp.layer.mixer_norm), .overwrite = true});
  if (has_draws) {
    layer(mtp.layer, mtp.final_norm);
    score(mtp.final_norm, head, true);
    return;
  }
  // Later rows see these only through their keys and values.
  const std::vector<ops::Matrix>& projections = mtp.layer.mixer_in;
  device_.apply(ops::Project{.in = normed_, .matrices = {projections[1], projections[2]}, .out = projected_});
  ops::Attention attention = std::get<ops::Attention>(mtp.layer.mixer);
  attention.cache_only = true;
  mix(attention);
}

ops::Residual Forward::residual(const float* next_norm) const {
  return {.values = residual_, .normed = normed_, .norm = next_norm};
}

void Forward::layer(const LayerWeights& weights, const float* next_norm) {
  device_.apply(ops::Project{.in = normed_, .matrices = weights.mixer_in, .out = projected_});
  const ops::Operand mixed = std::visit([&](const auto& mixer) { return mix(mixer); }, weights.mixer);
  device_.apply(
      ops::ProjectResidual{.in = mixed, .matrix = weights.mixer_out, .residual = residual(weights.feed_forward_norm)});
  std::visit([&](const auto& ffn) { feed_forward(ffn, next_norm); }, weights.feed_forward);
}

ops::Operand Forward::mix(ops::Attention op) {
  op.projected = projected_;
  op.out = attended_;
  device_.apply(op);
  return op.out;
}

ops::Operand Forward::mix(ops::DeltaRule op) {
  op.projected = projected_;
  op.out = recalled_;
  device_.apply(op);
  return op.out;
}

void Forward::feed_forward(const ops::FeedForward& weights, const float* next_norm) {
  device_.apply(ops::ProjectGated{.in = normed_, .gate = weights.gate, .up = weights.up, .out = inner_});
  device_.apply(ops::ProjectResidual{.in = inner_, .matrix = weights.down, .residual = residual(next_norm)});
}

void Forward::feed_forward(ops::Experts op, const float* next_norm) {
  op.residual = residual(next_norm);
  device_.apply(op);
}

void Forward::score(const float* norm, const Head& head, bool has_draws) {
  device_.apply(
      ops::LmHead{.residual = residual_, .norm = norm, .epsilon = epsilon_, .head = head.matrix, .logits = logits_});
  if (!has_draws) return;
  device_.apply(
      ops::Sample{.logits = logits_, .stride = head.matrix.rows, .columns = head.columns, .tokens = head.tokens});
}

}  // namespace outrider
