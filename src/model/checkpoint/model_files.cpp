#include "model/checkpoint/model_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "formats/companions.h"
#include "model/checkpoint/tensor_table.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;

bool speaks_of_rotation(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::any_of(std::array{"hadamard", "rotation", "quarot", "spinquant"},
                             [&](const char* word) { return name.find(word) != std::string::npos; });
}

// Rotated weights have ordinary names and types, and give garbage unless their inputs are rotated too.
std::shared_ptr<const Gguf> open_gguf(const fs::path& path) {
  auto gguf = std::make_shared<const Gguf>(path);
  if (gguf->string("general.type") == "adapter" || gguf->has("adapter.type")) {
    throw FileError(path, "this is a LoRA adapter, not a model; merge it into its model first");
  }
  for (const std::string_view key : gguf->keys()) {
    if (speaks_of_rotation(std::string(key))) {
      throw FileError(path, fmt::format("key {} marks rotated weights, which are not supported", key));
    }
  }
  return gguf;
}

// These files change what the weights beside them mean.
void refuse_side_files(const fs::path& folder) {
  constexpr std::array<std::string_view, 6> kDataFiles = {".json", ".safetensors", ".bin", ".pt", ".npz", ".npy"};
  for (const std::string& name : file_names(folder)) {
    if (std::ranges::count(kDataFiles, fs::path(name).extension().native()) == 0) continue;
    if (name == "adapter_config.json" || name.starts_with("adapter_model.") || name == "adapters.safetensors") {
      throw FileError(folder / name,
                      "a LoRA adapter is not supported; merge it into the weights, or remove it if that was done");
    }
    if (speaks_of_rotation(name)) throw FileError(folder / name, "this marks rotated weights, which are not supported");
    if (name == "mask_embedding.pt") throw FileError(folder / name, "a draft's own mask embedding is not supported");
  }
}

// Some trainers repeat the wrappers, and move the vision tower and MTP under them.
StoredTensors unwrapped(const StoredTensors& stored, const fs::path& path) {
  StoredTensors tensors;
  auto next = tensors.end();  // most names stay in their order
  for (const auto& [stored_name, tensor] : stored) {
    std::string_view name = stored_name;
    while (name.starts_with("model.") || name.starts_with("language_model.")) name.remove_prefix(name.find('.') + 1);
    const std::size_t before = tensors.size();
    next = std::next(tensors.emplace_hint(next, name, tensor));
    if (tensors.size() == before) {
      throw FileError(path, fmt::format("tensor {} appears under two prefixes", name));
    }
  }
  return tensors;
}

}  // namespace

ModelFiles::ModelFiles(const fs::path& path) : path_(path) {
  std::error_code unreadable;
  if (path.extension() == ".safetensors" && fs::is_regular_file(path, unreadable)) {
    path_ = path.has_parent_path() ? path.parent_path() : ".";
  }
  if (!fs::is_directory(path_, unreadable)) {
    gguf_ = open_gguf(path_);
    path_ = gguf_->path();
    tensors_ = {gguf_, &gguf_->tensors()};
    return;
  }
  refuse_side_files(path_);
  if (!fs::exists(path_ / "config.json", unreadable)) {
    throw FileError(path_, "the folder has no config.json; for a GGUF model, name the file itself");
  }
  safetensors_ = std::make_shared<const Safetensors>(path_);
  tensors_ = std::make_shared<const StoredTensors>(unwrapped(safetensors_->tensors(), path_));
}

bool ModelFiles::holds(const std::string& name) const { return has_weight(*tensors_, name); }

void ModelFiles::add_companion(const fs::path& file, const std::string& prefix) {
  StoredTensors own;
  if (gguf_) {
    const auto gguf = open_gguf(file);
    own = gguf->tensors();
    // Older MTP files of a model with streams give their own last mixer the name of the model's.
    for (const char* part : {"norm", "down", "up"}) {
      auto old = own.extract(fmt::format("output_hc_{}.weight", part));
      if (old) own.emplace(fmt::format("{}nextn.hc_head_{}.weight", prefix, part), old.mapped());
    }
    companion_ = gguf;
  } else {
    const auto shard = std::make_shared<const Safetensors>(file.parent_path(), std::set{file.filename().string()});
    own = unwrapped(shard->tensors(), file);
    companion_ = shard;
  }
  std::erase_if(own, [&](const auto& entry) { return !entry.first.starts_with(prefix); });
  own.insert(tensors_->begin(), tensors_->end());
  tensors_ = std::make_shared<const StoredTensors>(std::move(own));
}

void ModelFiles::expect(TensorLayout layout) {
  layout_ = std::move(layout);
  TensorTable(*this).check();
}

}  // namespace outrider
