#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/weight_type.h"
#include "model/checkpoint/config.h"
#include "model/checkpoint/draft_config.h"

namespace outrider {

// clang-format off
enum class DraftTensor : std::uint8_t {
  Fuse, ContextNorm, FinalNorm, Head, HeadTokens, Predecessors, Successors, Factors, Confidence, ConfidenceBias,
  // Of each layer
  AttentionNorm, Query, Key, Value, AttentionOut, QueryNorm, KeyNorm, FeedForwardNorm, Gate, Up, Down,
  AttentionBase, AttentionDeltas, FeedForwardBase, FeedForwardDeltas,
};
// clang-format on

// A block drafter's files, mapped and checked against the model that it is to draft for.
class DraftCheckpoint {
 public:
  // `path` is a GGUF file, or a safetensors folder or its .safetensors file. Throws FileError if anything is missing,
  // corrupt or not supported, or does not fit the target.
  DraftCheckpoint(std::filesystem::path path, const ModelConfig& target);

  [[nodiscard]] const DraftConfig& config() const { return config_; }
  // The token of each row of its own head. Empty if it uses the target's.
  [[nodiscard]] const std::vector<std::int32_t>& head_tokens() const { return head_tokens_; }

  // Whether the configuration calls for it.
  [[nodiscard]] bool has(DraftTensor tensor) const { return !shape(tensor).empty(); }
  [[nodiscard]] MatrixData matrix(DraftTensor tensor, int layer = 0) const;
  [[nodiscard]] std::vector<float> values(DraftTensor tensor, int layer = 0) const;

 private:
  void open();
  void check_fit(const ModelConfig& target);
  void read_head_tokens();
  void check_tensors() const;
  [[nodiscard]] std::string name(DraftTensor tensor, int layer = 0) const;
  [[nodiscard]] std::vector<std::int64_t> shape(DraftTensor tensor) const;
  [[nodiscard]] const StoredTensor* find(DraftTensor tensor, int layer = 0) const;

  std::filesystem::path path_;
  std::shared_ptr<const StoredTensors> tensors_;  // keeps the files mapped
  bool is_gguf_ = false;
  DraftConfig config_;
  std::vector<std::int32_t> head_tokens_;
};

}  // namespace outrider
