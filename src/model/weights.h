#pragma once

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "model/arena.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/tensor_table.h"
#include "model/model.h"
#include "ops/device.h"

namespace outrider {

// Where an operator takes weights, it is kept here with everything but its buffers filled in.
struct LayerWeights {
  const float* mixer_norm = nullptr;
  std::vector<ops::Matrix> mixer_in;  // query, key, value; or qkv, z, a, b
  std::variant<ops::Attention, ops::DeltaRule> mixer;
  ops::Matrix mixer_out;
  const float* feed_forward_norm = nullptr;
  std::variant<ops::FeedForward, ops::Experts> feed_forward;
};

struct MtpWeights {
  const float* token_norm = nullptr;
  const float* hidden_norm = nullptr;
  ops::Matrix join;
  LayerWeights layer;
  const float* final_norm = nullptr;
};

struct Weights {
  ops::Matrix embedding;
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  ops::Matrix head;
  std::optional<MtpWeights> mtp;

  // What the layers' offsets add up to.
  std::size_t page_bytes = 0;
  ops::DeltaBytes delta_bytes;
};

void write_matrices(ops::Device& device, const ops::Matrix& to, const StoredMatrices& from);
// `host` takes what ModelOptions::offload leaves in host memory.
Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host);

}  // namespace outrider
