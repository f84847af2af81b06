// A vision tower's files, mapped and checked: a model's own safetensors, or the mmproj file beside a GGUF model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/checkpoint/checkpoint.h"

namespace outrider::vision {

struct TowerConfig {
  int blocks = 0;
  int width = 0;
  int heads = 0;
  int feed_forward = 0;
  int output = 0;      // the width of the model's embeddings
  int table_side = 0;  // of the learned positions
  float epsilon = 1e-6F;
};

// Each but the table has a weight and a bias. Those from Norm1 to Down are in every block.
enum class Part : std::uint8_t { Patches, Table, Norm1, Qkv, Out, Norm2, Up, Down, MergerNorm, MergerUp, MergerDown };

struct PartShape {
  int rows = 0;
  int columns = 0;  // 0 for a norm
};

PartShape shape_of(Part part, const TowerConfig& config);

// Opening reads no weights. It must not outlive the checkpoint. Everything throws FileError.
class TowerFiles {
 public:
  // Empty if the model has no tower. `mmproj` is a file to take in place of the model's own, unless it is empty.
  static std::optional<TowerFiles> find(const Checkpoint& model, const std::filesystem::path& mmproj = {});

  [[nodiscard]] const TowerConfig& config() const { return config_; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] bool is_mmproj() const { return gguf_ != nullptr; }

  // A matrix in FP16, padded with zeros to this shape.
  [[nodiscard]] std::vector<std::uint16_t> matrix(Part part, int block, PartShape padded) const;
  // The weights of a norm or the table.
  [[nodiscard]] std::vector<float> weights(Part part, int block) const;
  [[nodiscard]] std::vector<float> bias(Part part, int block) const;

 private:
  struct Rows;

  TowerFiles(const Checkpoint& model, const std::filesystem::path& mmproj);

  [[nodiscard]] std::string name(Part part, int block, const char* suffix) const;
  [[nodiscard]] Rows find_rows(const std::string& name, int rows, int columns) const;
  // The patch embedding of an mmproj has a tensor for each frame. Any other part has one.
  [[nodiscard]] std::vector<Rows> find_weights(Part part, int block) const;

  std::filesystem::path path_;
  std::shared_ptr<const Gguf> gguf_;
  const StoredTensors* tensors_ = nullptr;
  TowerConfig config_;
};

}  // namespace outrider::vision
