// Each architecture has a file of its own, which defines one of these, and a place in kArchitectures (config.cpp).
#pragma once

#include <array>

#include "model/checkpoint/settings.h"

namespace outrider {

struct Architecture {
  std::string_view name;        // GGUF's general.architecture
  std::string_view model_type;  // config.json's, which may also end in "_text"
  Traits traits;
  // Both get a configuration in which the keys of every transformer are read, and every layer attends. The first is
  // null if no converter writes such a GGUF.
  void (*read_gguf)(const Settings<Gguf>& settings, ModelConfig& config);
  void (*read_json)(const Settings<JsonObject>& settings, ModelConfig& config);
};

extern const Architecture kLlama;
extern const Architecture kQwen35;
extern const Architecture kQwen35Moe;
extern const Architecture kQwen3Next;
extern const Architecture kQwen4;
extern const Architecture kQwen4Exp;
extern const Architecture kQwen4Moe;

// Safetensors keep the constants of the n-gram hash in these tensors of its layer.
inline constexpr std::array<std::string_view, 3> kNgramHashTensors = {"ple.ple_embedding.layer_multipliers",
                                                                      "ple.ple_embedding.ngram_heads_offsets",
                                                                      "ple.ple_embedding.ngram_heads_vocab_sizes"};
// Reads those, and the token that an image is hashed as. `file` is the whole config.json. Throws FileError.
void read_ngram_hash(const StoredTensors& tensors, const std::filesystem::path& path, const JsonObject& file,
                     ModelConfig& config);
// Throws FileError if the streams, the indexer or the n-gram layer are impossible.
void check_qwen4(const ModelConfig& config, const std::filesystem::path& path);

}  // namespace outrider
