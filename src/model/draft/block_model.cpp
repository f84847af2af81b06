#include "model/draft/block_model.h"

#include <algorithm>
#include <stdexcept>

namespace outrider {
namespace {

ops::Drafting& drafting_of(ops::Device& device) {
  if (device.drafting() == nullptr) {
    throw std::invalid_argument("--draft does not run on the " + device.name() + "; use --device cpu or leave it out");
  }
  return *device.drafting();
}

}  // namespace

BlockModel::BlockModel(const Weights& target, const ModelOptions& options, Arena& arena)
    : device_(arena.device()),
      drafting_(drafting_of(device_)),
      config_(options.draft->config()),
      embedding_(target.embedding),
      weights_(load_draft_weights(*options.draft, options.quantise_draft, options.token_count, arena)) {
  const int all_rows = ops::padded_rows(std::max(options.max_prefill_rows, options.max_tree_rows));
  const int block_rows = ops::padded_rows(options.max_tree_rows);
  const auto floats = [](int rows, int width) { return static_cast<std::size_t>(rows) * width; };
  const ops::AttentionShape& shape = config_.attention;
  const int widest = std::max({(shape.heads + 2 * shape.kv_heads) * shape.head_size, config_.width, config_.rank});
  residual_ = arena.take<float>(floats(all_rows, config_.width));
  projected_ = arena.take<float>(std::max(floats(all_rows, weights_.context_in.rows), floats(block_rows, widest)));
  deltas_ = arena.take<float>(floats(block_rows, weights_.layers.front().around_attention.mixer_deltas.rows));
  taps_ = arena.take_operand(all_rows, weights_.fuse.columns);
  normed_ = arena.take_operand(all_rows, config_.width);
  normed_.squares = reinterpret_cast<float*>(arena.take<std::byte>(device_.squares_bytes(config_.width)));
  normed_.epsilon = config_.epsilon;
  mixed_ = arena.take_operand(block_rows, config_.width);
  attended_ = arena.take_operand(block_rows, shape.heads * shape.head_size);
  inner_ = arena.take_operand(block_rows, config_.feed_forward);

  std::size_t offset = target.page_bytes - page_bytes(config_, options.cache_type);
  const auto place = [&](ops::Attention& op) {
    op.projected = projected_;
    op.page_bytes = target.page_bytes;
    op.page_offset = offset;
    op.cache_type = options.cache_type;
    op.out = attended_;
  };
  place(weights_.context.first);
  for (DraftLayer& layer : weights_.layers) {
    place(layer.attention.attention);
    offset += ops::layer_page_bytes(shape, options.cache_type);
  }
}

void BlockModel::tap(int layer, const float* residual) {
  for (int i = 0; i < std::ssize(config_.taps); ++i) {
    if (config_.taps[i] == layer) drafting_.apply(ops::Tap{residual, config_.width, taps_, i * config_.width});
  }
}

void BlockModel::cache_context() {
  ops::Residual fused = residual(weights_.context_norm);
  fused.normed.epsilon *= ops::kTapScale * ops::kTapScale;  // so that the norm undoes the taps' scale exactly
  device_.apply(ops::ProjectResidual{.in = taps_, .matrix = weights_.fuse, .residual = fused, .overwrite = true});
  device_.apply(ops::Project{.in = fused.normed, .matrices = {weights_.context_in}, .out = projected_});
  drafting_.apply(weights_.context);
}

void BlockModel::draft(const Head& head, float* logits) {
  run_layers();
  if (weights_.features)
    device_.apply(ops::Project{.in = normed_, .matrices = {*weights_.features}, .out = projected_});
  device_.apply(ops::LmHead{residual_, weights_.final_norm, config_.epsilon, head.matrix, logits});
  choose({.logits = logits, .stride = head.matrix.rows, .columns = head.columns, .tokens = head.tokens});
}

void BlockModel::run_layers() {
  const std::vector<DraftLayer>& layers = weights_.layers;
  device_.apply(ops::Embed{.table = embedding_, .residual = residual(layers.front().around_attention.norm)});
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const DraftLayer& layer = layers[i];
    const ops::FeedForward& ffn = layer.feed_forward;
    device_.apply(ops::Project{.in = enter(layer.around_attention), .matrices = layer.attention_in, .out = projected_});
    drafting_.apply(layer.attention);
    leave(layer.around_attention, attended_, layer.attention_out, layer.around_feed_forward.norm);
    device_.apply(
        ops::ProjectGated{.in = enter(layer.around_feed_forward), .gate = ffn.gate, .up = ffn.up, .out = inner_});
    leave(layer.around_feed_forward, inner_, ffn.down,
          i + 1 < layers.size() ? layers[i + 1].around_attention.norm : weights_.final_norm);
  }
}

// Side 0 comes before the sublayer and side 1 after it.
ops::RowMixer BlockModel::mixer(const DraftSublayer& sublayer, int side) const {
  const int stride = sublayer.mixer_deltas.rows;
  return {.taps = config_.mixer_taps,
          .group = config_.mixer_group,
          .base = sublayer.mixer_base + std::ptrdiff_t{side} * config_.mixer_taps * config_.width,
          .deltas = deltas_ + side * stride / 2,
          .delta_stride = stride};
}

ops::Operand BlockModel::enter(const DraftSublayer& sublayer) {
  if (config_.mixer_taps == 0) return normed_;
  device_.apply(ops::Project{.in = normed_, .matrices = {sublayer.mixer_deltas}, .out = deltas_});
  drafting_.apply(ops::MixInput{mixer(sublayer, 0), residual(sublayer.norm), mixed_});
  return mixed_;
}

void BlockModel::leave(const DraftSublayer& sublayer, const ops::Operand& in, const ops::Matrix& matrix,
                       const float* next_norm) {
  if (config_.mixer_taps == 0) {
    device_.apply(ops::ProjectResidual{.in = in, .matrix = matrix, .residual = residual(next_norm)});
    return;
  }
  device_.apply(ops::Project{.in = in, .matrices = {matrix}, .out = projected_});
  drafting_.apply(ops::MixResidual{mixer(sublayer, 1), projected_, residual(next_norm)});
}

void BlockModel::choose(const ops::Sample& sample) {
  if (!weights_.select) {
    device_.apply(sample);
    return;
  }
  ops::Select select = *weights_.select;
  select.from = sample;
  if (weights_.features) (config_.kind == DraftKind::DSpark ? select.confidence_logits : select.factors) = projected_;
  drafting_.apply(select);
}

}  // namespace outrider
