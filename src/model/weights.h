#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/row_table.h"
#include "model/decoder.h"
#include "model/model.h"

namespace outrider {

// An LM head, and the tokens that its rows stand for (see ops::Sample).
struct Head {
  ops::Matrix matrix;
  int columns = 0;
  const std::int32_t* tokens = nullptr;

  [[nodiscard]] ops::Sample sample(const float* logits) const {
    return {.logits = logits, .stride = matrix.outputs(), .columns = columns, .tokens = tokens};
  }
};

struct MtpWeights {
  const float* token_norm = nullptr;
  const float* hidden_norm = nullptr;
  ops::Matrix input;
  LayerWeights layer;
  const float* final_norm = nullptr;
  ops::StreamMixer final_mixer;
};

struct NgramWeights {
  int layer = 0;       // of Weights::layers, before which it runs
  ops::NgramLayer op;  // without its buffers
  RowTable table;
};

struct Weights {
  ops::Matrix embedding;
  std::vector<LayerWeights> layers;   // from Shard::first_layer on
  const float* final_norm = nullptr;  // or that of the next rank's first layer
  ops::StreamMixer final_mixer;       // with several residual streams, it gives the head's input
  ops::Matrix head;
  std::optional<NgramWeights> ngram;  // unless another rank has it
  std::optional<MtpWeights> mtp;
  StateLayout state;  // a block draft adds its layers too
};

// `host` takes what ModelOptions::offload leaves in host memory.
Weights load_weights(const Checkpoint& checkpoint, const ModelOptions& options, Arena& arena, Arena& host);

}  // namespace outrider
