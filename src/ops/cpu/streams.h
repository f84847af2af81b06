// The CPU's operators for several residual streams (ops/streams.h).
#pragma once

#include <span>

#include "ops/cpu/context.h"
#include "ops/streams.h"

namespace outrider::ops::cpu {

class CpuStreams final : public Streams {
 public:
  explicit CpuStreams(Context& context) : context_(context) {}

  void apply(const UpdateStreams& op) override;
  void apply(const MixStreams& op) override;
  void apply(const StreamsHead& op) override;
  void apply(const MtpStreams& op) override;
  void apply(const NgramLayer& op) override;

 private:
  // A row of `out` gets the products of the matrices, one after the other.
  void project(const float* in, int rows, std::span<const Matrix> matrices, Rows out);

  Context& context_;
  Scratch<float> inputs_;
  Scratch<float> hidden_;
  Scratch<float> outputs_;
  Scratch<InputBlock> blocks_;
};

}  // namespace outrider::ops::cpu
