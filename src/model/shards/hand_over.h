#pragma once

#include <optional>
#include <span>
#include <vector>

#include "model/draft/taps.h"
#include "model/model.h"
#include "model/residual.h"

namespace outrider {

// Hands a step from one rank's layers to the next rank's. The residual travels with its norm already applied, since the
// operator that ends a layer applies the next layer's norm in an order of its own. A block draft's taps travel with it.
class HandOver {
 public:
  HandOver(const ModelOptions& options, Arena& arena);

  // It must be told of each step, since only the step's rows travel.
  void begin(const ops::Step& step);

  // Gives the taps that this rank's layers fill: those of its own draft, or else those that it only passes on.
  [[nodiscard]] const Taps* taps(const Taps* own) const { return passed_taps_ ? &*passed_taps_ : own; }
  // `taps` may be null.
  void receive(ResidualStream& residual, const Taps* taps) const;
  void send(ResidualStream& residual, const Taps* taps) const;

 private:
  [[nodiscard]] std::vector<std::span<std::byte>> carried(ResidualStream& residual, const Taps* taps, int layer) const;

  ops::Device& device_;
  Shard shard_;
  std::optional<Taps> passed_taps_;
  ops::StepKind kind_ = ops::StepKind::Tree;
  int rows_ = 0;
};

}  // namespace outrider
