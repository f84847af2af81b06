#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/draft_config.h"
#include "model/checkpoint/model_files.h"

namespace outrider {

// A block drafter's files, mapped and checked against the model that it is to draft for.
class DraftCheckpoint : public ModelFiles {
 public:
  // Throws FileError if anything is missing, corrupt or not supported, or does not fit the target.
  DraftCheckpoint(const std::filesystem::path& location, const ModelConfig& target);

  [[nodiscard]] const DraftConfig& config() const { return config_; }
  // The token of each row of its own LM head. Empty if it uses the target's.
  [[nodiscard]] const std::vector<std::int32_t>& head_tokens() const { return head_tokens_; }

 private:
  void check_fit(const ModelConfig& target);
  void read_head_tokens();

  DraftConfig config_;
  std::vector<std::int32_t> head_tokens_;
};

}  // namespace outrider
