#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/model_files.h"
#include "text/token.h"

namespace outrider {

// A target model's files, mapped and checked. Opening reads no weights.
class Checkpoint : public ModelFiles {
 public:
  // Throws FileError if anything is missing, corrupt or not supported.
  explicit Checkpoint(const std::filesystem::path& location);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  // The tokens that end a reply.
  [[nodiscard]] const std::vector<TokenId>& stop_tokens() const { return stop_tokens_; }

 private:
  void read_stop_tokens(const Gguf& file);
  void read_stop_tokens(const std::filesystem::path& folder);
  void add_stop_tokens(const std::vector<std::int64_t>& tokens);

  ModelConfig config_;
  std::vector<TokenId> stop_tokens_;
};

}  // namespace outrider
