#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "model/checkpoint/config.h"
#include "text/token.h"

namespace outrider {

// A model's files, mapped and checked. Opening reads no weights. Copies share the mapping.
class Checkpoint {
 public:
  // `path` is a GGUF file (any shard), or a safetensors folder or one of its .safetensors files. Throws FileError if
  // anything is missing, corrupt or not supported.
  explicit Checkpoint(const std::filesystem::path& path);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const StoredTensors& tensors() const { return gguf_ ? gguf_->tensors() : safetensors_->tensors(); }

  // The tokenizer and the chat template are in gguf(), or, where that is null, in the folder path().
  [[nodiscard]] const Gguf* gguf() const { return gguf_.get(); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // The tokens that end a reply.
  [[nodiscard]] const std::vector<TokenId>& stop_tokens() const { return stop_tokens_; }

 private:
  void open_gguf();
  void open_folder();
  void add_stop_tokens(const std::vector<std::int64_t>& tokens);

  std::filesystem::path path_;
  std::shared_ptr<const Gguf> gguf_;
  std::shared_ptr<const Safetensors> safetensors_;
  ModelConfig config_;
  std::vector<TokenId> stop_tokens_;
};

}  // namespace outrider
