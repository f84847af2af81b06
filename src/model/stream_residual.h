#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/residual.h"
#include "ops/streams.h"

namespace outrider {

// The policy of several residual streams (ops/streams.h). A sublayer leaves its output in values(), and the next mixer
// adds it to the streams, which saves a launch. So a step must end with a mixer or with settle().
class StreamResidual final : public ResidualStream {
 public:
  StreamResidual(int rows, const DecoderConfig& config, Arena& arena);

  ops::Operand enter(const ResidualWeights& own) override { return mix(own.streams); }
  void leave(const ResidualWeights& own, const ops::Operand& in, const ops::Matrix& matrix,
             const float* next_norm) override;
  void apply(const ResidualWeights& own, ops::Experts op, const float* next_norm) override;
  std::vector<std::span<std::byte>> carried(int rows, ops::StepKind kind) override;

  // Every stream starts as what Embed has left in values().
  void start() { update_ = {.output = values()}; }
  ops::Operand mix(const ops::StreamMixer& mixer);
  // Gives the streams, with the last sublayer's output added.
  const ops::StreamSet& settle();

 private:
  ops::Device& device_;
  float* output_;  // values()
  ops::StreamSet streams_;
  ops::Operand mixed_;
  std::array<float*, 2> gains_;  // the last mixer's, and room for the next one's
  ops::StreamUpdate update_;     // what the streams still lack
};

}  // namespace outrider
