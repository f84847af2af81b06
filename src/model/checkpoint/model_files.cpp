#include "model/checkpoint/model_files.h"

#include "model/checkpoint/tensor_table.h"

namespace outrider {

namespace fs = std::filesystem;

ModelFiles::ModelFiles(const fs::path& path) : path_(path) {
  std::error_code unreadable;
  if (path.extension() == ".safetensors" && fs::is_regular_file(path, unreadable)) {
    path_ = path.has_parent_path() ? path.parent_path() : ".";
  }
  if (!fs::is_directory(path_, unreadable)) {
    gguf_ = std::make_shared<const Gguf>(path_);
    path_ = gguf_->path();
    tensors_ = {gguf_, &gguf_->tensors()};
    return;
  }
  if (!fs::exists(path_ / "config.json", unreadable)) {
    throw FileError(path_, "the folder has no config.json; for a GGUF model, name the file itself");
  }
  safetensors_ = std::make_shared<const Safetensors>(path_);
  StoredTensors tensors;
  for (const auto& [stored_name, tensor] : safetensors_->tensors()) {
    std::string_view name = stored_name;
    for (const std::string_view wrapper : {"model.", "language_model."}) {
      if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
    }
    tensors.emplace(name, tensor);
  }
  tensors_ = std::make_shared<const StoredTensors>(std::move(tensors));
}

bool ModelFiles::holds(const std::string& name) const {
  return tensors_->contains(name) || tensors_->contains(name + "_packed");
}

void ModelFiles::expect(TensorLayout layout) {
  layout_ = std::move(layout);
  TensorTable(*this).check();
}

}  // namespace outrider
