#include "model/decoder.h"

#include <algorithm>

#include "model/streamed_weights.h"

namespace outrider {

Decoder::Decoder(std::span<const LayerWeights> layers, int rows, ResidualStream& residual, const StateLayout& state,
                 Arena& arena)
    : device_(arena.device()), residual_(residual), state_(state) {
  std::size_t widest = 0;
  for (const LayerWeights& layer : layers) {
    std::size_t width = 0;
    for (const ops::Matrix& matrix : layer.mixer_in) width += matrix.rows;
    widest = std::max(widest, width);
    ops::Operand& mixed = std::holds_alternative<ops::DeltaRule>(layer.mixer) ? recalled_ : attended_;
    if (mixed.width == 0) mixed = arena.take_operand(rows, layer.mixer_out.inputs());
    const auto* dense = std::get_if<ops::FeedForward>(&layer.feed_forward);
    if (dense != nullptr && inner_.width == 0) inner_ = arena.take_operand(rows, dense->down.inputs());
  }
  projected_ = arena.take<float>(rows * widest);
}

void Decoder::run(std::span<const LayerWeights> layers, const float* final_norm,
                  const std::function<void(int)>& after_layer) {
  for (int i = 0; i < std::ssize(layers); ++i) {
    const LayerWeights& layer = layers[i];
    if (layer.streamed != nullptr) layer.streamed->enter(layer);
    device_.apply(
        ops::Project{.in = residual_.enter(layer.around_mixer), .matrices = layer.mixer_in, .out = projected_});
    const ops::Operand mixed = std::visit([&](const auto& mixer) { return mix(mixer); }, layer.mixer);
    residual_.leave(layer.around_mixer, mixed, layer.mixer_out, layer.around_feed_forward.norm);
    feed_forward(layer, i + 1 < std::ssize(layers) ? layers[i + 1].around_mixer.norm : final_norm);
    if (layer.streamed != nullptr) layer.streamed->leave();
    if (after_layer) after_layer(i);
  }
}

void Decoder::fill_cache(const LayerWeights& layer) {
  const ops::Operand in = residual_.enter(layer.around_mixer);
  device_.apply(
      ops::Project{.in = in, .matrices = {layer.mixer_in.begin() + 1, layer.mixer_in.end()}, .out = projected_});
  if (const auto* sparse = std::get_if<ops::SparseAttention>(&layer.mixer)) {
    ops::SparseAttention op = *sparse;
    op.attention.cache_only = true;
    mix(op);
    return;
  }
  ops::Attention attention = std::get<ops::Attention>(layer.mixer);
  attention.cache_only = true;
  mix(attention);
}

ops::Attention Decoder::with_buffers(ops::Attention op) const {
  op.projected = projected_;
  op.page_bytes = state_.bytes().page;
  op.out = attended_;
  return op;
}

ops::Operand Decoder::mix(const ops::Attention& op) {
  device_.apply(with_buffers(op));
  return attended_;
}

ops::Operand Decoder::mix(ops::BlockAttention op) {
  op.attention = with_buffers(op.attention);
  device_.drafting()->apply(op);
  return attended_;
}

ops::Operand Decoder::mix(ops::SparseAttention op) {
  op.attention = with_buffers(op.attention);
  ops::SparseMixer::of(device_)->apply(op);
  return attended_;
}

ops::Operand Decoder::mix(ops::DeltaRule op) {
  op.projected = projected_;
  op.out = recalled_;
  device_.apply(op);
  return recalled_;
}

void Decoder::feed_forward(const LayerWeights& layer, const float* next_norm) {
  const ResidualWeights& own = layer.around_feed_forward;
  if (const auto* op = std::get_if<ops::Experts>(&layer.feed_forward)) return residual_.apply(own, *op, next_norm);
  const auto& dense = std::get<ops::FeedForward>(layer.feed_forward);
  device_.apply(ops::ProjectGated{.in = residual_.enter(own), .gate = dense.gate, .up = dense.up, .out = inner_});
  residual_.leave(own, inner_, dense.down, next_norm);
}

}  // namespace outrider
