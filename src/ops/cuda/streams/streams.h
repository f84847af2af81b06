// The GPU's operators for several residual streams (ops/streams.h). Each is defined beside its kernels.
#pragma once

#include "ops/cuda/runtime/context.h"
#include "ops/streams.h"

namespace outrider::ops::cuda {

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(Context& context) : context_(context) {}

  void apply(const UpdateStreams& op) override;
  void apply(const MixStreams& op) override { context_.is_prefill() ? mix_prefill(op) : mix_tree(op); }
  void apply(const StreamsHead& op) override;
  void apply(const MtpStreams& op) override;
  void apply(const NgramLayer& op) override;

 private:
  void mix_tree(const MixStreams& op);
  void mix_prefill(const MixStreams& op);

  Context& context_;
};

}  // namespace outrider::ops::cuda
