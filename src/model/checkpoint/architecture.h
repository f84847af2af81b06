// Each architecture has a file of its own, which defines one of these, and a place in kArchitectures (config.cpp).
#pragma once

#include "model/checkpoint/settings.h"

namespace outrider {

struct Architecture {
  std::string_view name;        // GGUF's general.architecture
  std::string_view model_type;  // config.json's, which may also end in "_text"
  Traits traits;
  // Both get a configuration in which the keys of every transformer are read, and every layer attends.
  void (*read_gguf)(const Settings<Gguf>& settings, ModelConfig& config);
  void (*read_json)(const Settings<JsonObject>& settings, ModelConfig& config);
};

extern const Architecture kLlama;
extern const Architecture kQwen35;
extern const Architecture kQwen35Moe;

}  // namespace outrider
