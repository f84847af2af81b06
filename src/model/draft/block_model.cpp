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

int step_rows(const ModelOptions& options) {
  return ops::padded_rows(std::max(options.max_prefill_rows, options.max_tree_rows));
}

// DFlash2's policy: a convolution along the block's rows comes before each sublayer, and another after it.
class ConvolvedResidual final : public ResidualStream {
 public:
  ConvolvedResidual(const ModelOptions& options, Arena& arena)
      : ResidualStream(step_rows(options), options.draft->config().width, options.draft->config().epsilon, arena),
        device_(arena.device()),
        kernel_(options.draft->config().conv_kernel),
        group_(options.draft->config().conv_group) {
    const std::size_t rows = ops::padded_rows(options.max_tree_rows);
    deltas_ = arena.take<float>(rows * options.draft->layout().sizes.conv_deltas);
    output_ = arena.take<float>(rows * normed().width);
    input_ = arena.take_operand(static_cast<int>(rows), normed().width);
  }

  ops::Operand enter(const ResidualWeights& own) override {
    device_.apply(ops::Project{.in = normed(), .matrices = {own.conv_deltas}, .out = deltas_});
    device_.drafting()->apply(ops::MixInput{convolution(own, 0), fused(own.norm), input_});
    return input_;
  }

  void leave(const ResidualWeights& own, const ops::Operand& in, const ops::Matrix& matrix,
             const float* next_norm) override {
    device_.apply(ops::Project{.in = in, .matrices = {matrix}, .out = output_});
    device_.drafting()->apply(ops::MixResidual{convolution(own, 1), output_, fused(next_norm)});
  }

 private:
  // Side 0 comes before the sublayer and side 1 after it.
  [[nodiscard]] ops::RowMixer convolution(const ResidualWeights& own, int side) const {
    return {.taps = kernel_,
            .group = group_,
            .base = own.conv_base + std::ptrdiff_t{side} * kernel_ * normed().width,
            .deltas = deltas_ + side * own.conv_deltas.rows / 2,
            .delta_stride = own.conv_deltas.rows};
  }

  ops::Device& device_;
  int kernel_;
  int group_;
  float* deltas_ = nullptr;
  float* output_ = nullptr;
  ops::Operand input_;
};

}  // namespace

BlockModel::BlockModel(Weights& target, const ModelOptions& options, Arena& arena)
    : device_(arena.device()),
      drafting_(drafting_of(device_)),
      config_(options.draft->config()),
      embedding_(target.embedding),
      weights_(load_draft_weights(options, target.state, arena)),
      residual_(config_.conv_kernel > 0
                    ? std::make_unique<ConvolvedResidual>(options, arena)
                    : std::make_unique<ResidualStream>(step_rows(options), config_.width, config_.epsilon, arena)),
      decoder_(weights_.layers, ops::padded_rows(options.max_tree_rows), *residual_, target.state, arena),
      taps_(config_, step_rows(options), arena),
      projected_(arena.take<float>(static_cast<std::size_t>(step_rows(options)) *
                                   std::max(weights_.context_kv.rows, config_.rank))) {
  weights_.context.first.projected = projected_;
  weights_.context.first.page_bytes = target.state.bytes().page;
}

void BlockModel::cache_context() {
  ops::Residual context = residual_->fused(weights_.context_norm);
  context.normed.epsilon *= ops::kTapScale * ops::kTapScale;  // so that RMSNorm undoes the taps' scale exactly
  device_.apply(ops::ProjectResidual{
      .in = taps_.operand(), .matrix = weights_.context_input, .residual = context, .overwrite = true});
  device_.apply(ops::Project{.in = context.normed, .matrices = {weights_.context_kv}, .out = projected_});
  drafting_.apply(weights_.context);
}

void BlockModel::draft(const Head& head, float* logits) {
  device_.apply(ops::Embed{.table = embedding_, .residual = residual_->fused(weights_.layers[0].around_mixer.norm)});
  decoder_.run(weights_.layers, weights_.final_norm);
  if (weights_.features) {
    device_.apply(ops::Project{.in = residual_->normed(), .matrices = {*weights_.features}, .out = projected_});
  }
  device_.apply(ops::LmHead{residual_->values(), weights_.final_norm, config_.epsilon, head.matrix, logits});
  if (!weights_.select) return device_.apply(head.sample(logits));
  ops::Select select = *weights_.select;
  select.from = head.sample(logits);
  if (weights_.features) (config_.kind == DraftKind::DSpark ? select.confidence_logits : select.factors) = projected_;
  drafting_.apply(select);
}

}  // namespace outrider
