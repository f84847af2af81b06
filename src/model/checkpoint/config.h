#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/stored_tensor.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"

namespace outrider {

class Gguf;
class JsonObject;

enum class Mixer : std::uint8_t { Attention, DeltaNet };

struct ModelConfig {
  std::string architecture;  // as GGUF names it: qwen35, qwen35moe or llama
  int width = 0;
  int vocabulary = 0;  // rows of the embedding, spare ones included
  int context = 0;     // the positions it was trained for
  float epsilon = 0;
  double rope_base = 0;
  std::vector<Mixer> layers;  // without the MTP layer
  ops::AttentionShape attention;
  ops::DeltaShape delta;
  int feed_forward = 0;  // the width of the dense FFN, or of the shared expert
  int experts = 0;       // 0 in a dense model
  int active_experts = 0;
  int expert_width = 0;
  bool tied_head = false;
  bool has_mtp = false;

  // A hybrid has gated attention, query and key norms, and norm weights that safetensors store less 1.
  [[nodiscard]] bool is_hybrid() const { return architecture != "llama"; }
};

// Both throw FileError, naming what is missing, impossible or not supported.
ModelConfig read_config(const Gguf& gguf);
ModelConfig read_config(const JsonObject& file, const StoredTensors& tensors);

}  // namespace outrider
