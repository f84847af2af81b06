// The plain transformer, such as SmolLM2.
#include "model/checkpoint/architecture.h"

namespace outrider {
namespace {

void read_gguf(const Settings<Gguf>& settings, ModelConfig& config) {
  settings.expect_number("expert_count", 0);
  settings.expect_number("expert_used_count", 0);
  config.feed_forward = settings.size("feed_forward_length", kMaxWidth);
}

void read_json(const Settings<JsonObject>& settings, ModelConfig& config) {
  settings.expect_flag("rope_interleaved", false);
  read_layer_types(settings, config.layers.size(), "full_attention");
  config.feed_forward = settings.size("intermediate_size", kMaxWidth);
}

}  // namespace

const Architecture kLlama{"llama", "llama", {.gguf_interleaves_qk = true}, read_gguf, read_json};

}  // namespace outrider
