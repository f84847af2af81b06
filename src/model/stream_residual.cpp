#include "model/stream_residual.h"

#include <stdexcept>
#include <utility>

namespace outrider {

StreamResidual::StreamResidual(int rows, const DecoderConfig& config, Arena& arena)
    : ResidualStream(rows, config.width, config.epsilon, arena),
      device_(arena.device()),
      output_(fused(nullptr).values),
      streams_{arena.take<float>(static_cast<std::size_t>(rows) * config.residual_width()), config.streams.count,
               config.width, config.epsilon},
      mixed_(arena.take_operand(rows, config.width)) {
  if (device_.streams() == nullptr) throw std::invalid_argument("the " + device_.name() + " has no residual streams");
  for (float*& gains : gains_) gains = arena.take<float>(static_cast<std::size_t>(rows) * streams_.count);
}

ops::Operand StreamResidual::mix(const ops::StreamMixer& mixer) {
  std::swap(gains_[0], gains_[1]);
  device_.streams()->apply(ops::MixStreams{streams_, std::exchange(update_, {}), mixer, gains_[0], mixed_});
  return mixed_;
}

void StreamResidual::leave(const ResidualWeights& /*own*/, const ops::Operand& in, const ops::Matrix& matrix,
                           const float* /*next_norm*/) {
  device_.apply(ops::Project{.in = in, .matrices = {matrix}, .out = output_});
  update_ = {output_, gains_[0]};
}

void StreamResidual::apply(const ResidualWeights& own, ops::Experts op, const float* /*next_norm*/) {
  op.in = enter(own);
  op.out = output_;
  device_.apply(op);
  update_ = {output_, gains_[0]};
}

const ops::StreamSet& StreamResidual::settle() {
  if (update_.output != nullptr) device_.streams()->apply(ops::UpdateStreams{streams_, std::exchange(update_, {})});
  return streams_;
}

std::vector<std::span<std::byte>> StreamResidual::carried(int rows, ops::StepKind /*kind*/) {
  return {std::as_writable_bytes(std::span(settle().values, static_cast<std::size_t>(rows) * streams_.row_values()))};
}

}  // namespace outrider
