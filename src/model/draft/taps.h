#pragma once

#include <algorithm>
#include <vector>

#include "model/arena.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "ops/drafting.h"

namespace outrider {

// Keeps the target's residual after the layers that a block drafter reads, side by side in one operand.
class Taps {
 public:
  Taps(const DraftConfig& config, int rows, Arena& arena)
      : device_(arena.device()),
        layers_(config.taps),
        width_(config.width),
        operand_(arena.take_operand(rows, static_cast<int>(layers_.size()) * width_)) {}

  // The target's step calls this after each of its layers.
  void after_layer(int layer, const float* residual) const {
    for (int i = 0; i < std::ssize(layers_); ++i) {
      if (layers_[i] == layer) device_.drafting()->apply(ops::Tap{residual, width_, operand_, i * width_});
    }
  }

  [[nodiscard]] bool has_any_before(int layer) const { return std::ranges::min(layers_) < layer; }
  [[nodiscard]] const ops::Operand& operand() const { return operand_; }

 private:
  ops::Device& device_;
  std::vector<int> layers_;
  int width_;
  ops::Operand operand_;
};

}  // namespace outrider
