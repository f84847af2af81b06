#pragma once

#include <optional>
#include <vector>

#include "model/checkpoint/draft_checkpoint.h"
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

}  // namespace outrider
