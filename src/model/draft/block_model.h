#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/checkpoint/draft_checkpoint.h"
#include "model/draft/taps.h"
#include "model/weights.h"

namespace outrider {

struct DraftWeights {
  ops::Matrix context_input;  // turns the target's tapped hidden states into one
  const float* context_norm = nullptr;
  ops::Matrix context_kv;  // every layer's key and value matrices once more, for one GEMM
  ops::CacheLayers context;
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  std::optional<Head> head;
  std::optional<ops::Select> select;
  std::optional<ops::Matrix> features;  // gives Select's factors, or DSpark's confidence logits
};

// Loads options.draft, whose layers declare their KV cache in `state`.
DraftWeights load_draft_weights(const ModelOptions& options, StateLayout& state, Arena& arena);

// A block drafter's two passes, as operators for Device::run().
class BlockModel {
 public:
  // Loads options.draft, and adds its layers to the target's KV pages.
  BlockModel(Weights& target, const ModelOptions& options, Arena& arena);

  [[nodiscard]] const DraftConfig& config() const { return config_; }
  // Null if it uses the target's LM head.
  [[nodiscard]] const Head* own_head() const { return weights_.head ? &*weights_.head : nullptr; }

  // The target's step fills the taps, and then calls the second, which writes the draft's keys and values for all of
  // the step's rows.
  [[nodiscard]] const Taps& taps() const { return taps_; }
  void cache_context();

  // This is a step of its own, whose sequences are blocks.
  void draft(const Head& head, float* logits);

 private:
  ops::Device& device_;
  ops::Drafting& drafting_;
  DraftConfig config_;
  ops::Matrix embedding_;
  DraftWeights weights_;
  std::unique_ptr<ResidualStream> residual_;
  Decoder decoder_;
  Taps taps_;
  float* projected_;
};

}  // namespace outrider
