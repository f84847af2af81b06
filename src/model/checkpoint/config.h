#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/checkpoint/rope.h"
#include "model/checkpoint/tensor_layout.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"

namespace outrider {

class ModelFiles;

// What every model of an architecture has, and its files therefore do not say.
struct Traits {
  bool gated_attention = false;
  bool qk_norms = false;             // RMSNorm on each head's query and key
  bool norms_less_one = false;       // see TensorLayout
  bool gguf_interleaves_qk = false;  // the converter permutes a head's rows, so that RoPE pairs neighbours
  bool may_have_mtp = false;
  bool may_have_tower = false;
  // These stand in where the files are silent.
  int head_size = 0;  // 0 divides the width among the heads
  double rotary_share = 1;
  int top_k = 0;
  float top_p = 1;
  std::string_view chat_template;  // for a GGUF
};

enum class Mixer : std::uint8_t { Attention, DeltaNet };

// What targets and drafts say alike of their layers.
struct DecoderConfig {
  int width = 0;
  int vocabulary = 0;  // rows of the embedding, padding included; 0 if a draft's files do not say
  float epsilon = 0;
  Rope rope;
  ops::AttentionShape attention;
  ops::DeltaShape delta;
  int feed_forward = 0;  // the width of the dense FFN, or of the shared expert
  int experts = 0;       // 0 in a dense model
  int active_experts = 0;
  int expert_width = 0;
};

struct ModelConfig : DecoderConfig {
  std::string architecture;  // as GGUF names it: qwen35, qwen35moe or llama
  Traits traits;
  int context = 0;            // the positions that it was trained for, or that YaRN stretches it to
  std::vector<Mixer> layers;  // without the MTP layer
  ZeroPoints zero_points = ZeroPoints::Unstated;
  bool tied_head = false;
  int mtp_layers = 0;    // that the settings claim; the first drafts at every depth
  bool has_mtp = false;  // Checkpoint sets it by the tensors, since fine-tunes drop them and keep the key
};

// Throws FileError, naming what is missing, impossible or not supported.
ModelConfig read_config(const ModelFiles& files);
TensorLayout tensor_layout(const ModelConfig& config);

}  // namespace outrider
