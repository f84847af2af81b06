#pragma once

#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "model/residual.h"
#include "model/state_layout.h"
#include "ops/drafting.h"
#include "ops/sparse_attention.h"

namespace outrider {

class StreamedWeights;

// An operator that takes weights is kept here, with everything but its buffers filled in.
struct LayerWeights {
  ResidualWeights around_mixer;
  std::vector<ops::Matrix> mixer_in;  // query, key, value and any indexer; or qkv, z, a, b
  std::variant<ops::Attention, ops::DeltaRule, ops::BlockAttention, ops::SparseAttention> mixer;
  ops::Matrix mixer_out;
  ResidualWeights around_feed_forward;
  std::variant<ops::FeedForward, ops::Experts> feed_forward;
  StreamedWeights* streamed = nullptr;  // unless null, it has the layer's large matrices
};

// Runs the layers of a target, of MTP or of a block draft. Its buffers never move, since a CUDA graph records their
// addresses.
class Decoder {
 public:
  // It takes buffers for layers shaped like these. `residual` and `state` must outlive it.
  Decoder(std::span<const LayerWeights> layers, int rows, ResidualStream& residual, const StateLayout& state,
          Arena& arena);

  // The stream must have been started with the first layer's norm. `after_layer` is given each layer's index.
  void run(std::span<const LayerWeights> layers, const float* final_norm,
           const std::function<void(int)>& after_layer = {});
  // Only writes an attention layer's keys and values to the KV cache.
  void fill_cache(const LayerWeights& layer);

 private:
  [[nodiscard]] ops::Attention with_buffers(ops::Attention op) const;
  ops::Operand mix(const ops::Attention& op);
  ops::Operand mix(ops::BlockAttention op);
  ops::Operand mix(ops::SparseAttention op);
  ops::Operand mix(ops::DeltaRule op);
  void feed_forward(const LayerWeights& layer, const float* next_norm);

  ops::Device& device_;
  ResidualStream& residual_;
  const StateLayout& state_;
  float* projected_ = nullptr;
  ops::Operand attended_;
  ops::Operand recalled_;  // from the delta rule
  ops::Operand inner_;     // of a dense FFN
};

}  // namespace outrider
