#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "model/checkpoint/tensor_layout.h"

namespace outrider {

// The mapped files of a target or a draft, in either format. Copies share the mapping.
class ModelFiles {
 public:
  // The settings and the tokenizer are in gguf(), or, where that is null, in the folder path().
  [[nodiscard]] const Gguf* gguf() const { return gguf_.get(); }
  [[nodiscard]] const Safetensors* safetensors() const { return safetensors_.get(); }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  // A folder's names come without the prefixes that transformers' wrapper classes add, such as "model.".
  [[nodiscard]] const StoredTensors& tensors() const { return *tensors_; }
  // Tells whether the tensor is there, be it plain or packed.
  [[nodiscard]] bool holds(const std::string& name) const;
  // Without a companion's.
  [[nodiscard]] const std::vector<MappedFile>& mappings() const {
    return gguf_ ? gguf_->files() : safetensors_->files();
  }
  [[nodiscard]] const TensorLayout& layout() const { return layout_; }

 protected:
  // `path` is a GGUF file (any shard), or a safetensors folder or one of its .safetensors files. Throws FileError.
  explicit ModelFiles(const std::filesystem::path& path);

  // Adds those tensors of another file, of the same format, whose names begin with `prefix`.
  void add_companion(const std::filesystem::path& file, const std::string& prefix);
  // Throws FileError unless the files hold exactly these tensors.
  void expect(TensorLayout layout);

 private:
  std::filesystem::path path_;
  std::shared_ptr<const Gguf> gguf_;
  std::shared_ptr<const Safetensors> safetensors_;
  std::shared_ptr<const void> companion_;
  std::shared_ptr<const StoredTensors> tensors_;
  TensorLayout layout_;
};

}  // namespace outrider
