#include "model/checkpoint/draft_checkpoint.h"

#include <fmt/core.h>

#include <cstring>

#include "formats/json_object.h"

namespace outrider {

DraftCheckpoint::DraftCheckpoint(const std::filesystem::path& location, const ModelConfig& target)
    : ModelFiles(location),
      config_(gguf() != nullptr ? read_draft_config(*gguf())
                                : read_draft_config(JsonObject(path() / "config.json"), tensors())) {
  check_fit(target);
  read_head_tokens();
  const auto confidence = tensors().find(gguf() != nullptr ? "conf_proj.weight" : "confidence_head.proj.weight");
  const bool has_confidence = confidence != tensors().end() && !confidence->second.shape.empty();
  expect(tensor_layout(config_, static_cast<int>(head_tokens_.size()),
                       has_confidence ? static_cast<int>(confidence->second.shape.back()) : 0));
}

void DraftCheckpoint::check_fit(const ModelConfig& target) {
  const auto refuse = [&](const std::string& mismatch) {
    throw FileError(path(), "this draft is for another model: " + mismatch);
  };
  const auto compare = [&](std::string_view what, int own, int targets) {
    if (own != 0 && own != targets) refuse(fmt::format("it needs {} {}, and the model has {}", what, own, targets));
  };
  const int layers = static_cast<int>(target.layers.size());
  compare("a hidden size of", config_.width, target.width);
  compare("a layer count of", config_.target_layers, layers);
  compare("a vocabulary of", config_.vocabulary, target.vocabulary);
  config_.vocabulary = target.vocabulary;
  const int last_tap = std::ranges::max(config_.taps);
  if (last_tap >= layers) refuse(fmt::format("it reads layer {}, and the model's last is {}", last_tap, layers - 1));
  // transformers gives that one after the final norm and serving engines before it, and no file says which it means.
  if (last_tap == layers - 1) throw FileError(path(), "a draft that reads the model's last layer is not supported");
  if (config_.mask_token >= target.vocabulary) {
    refuse(fmt::format("its mask token is {}, and the model has {} tokens", config_.mask_token, target.vocabulary));
  }
}

// safetensors hold each row's distance to its token, and GGUF the token.
void DraftCheckpoint::read_head_tokens() {
  if (!tensors().contains("d2t")) return;
  const StoredTensor* stored = &tensors().at("d2t");
  if (stored->type_name != "I64" || stored->shape.size() != 1 || stored->shape[0] < 1 ||
      stored->shape[0] > config_.vocabulary || std::ssize(stored->bytes) != 8 * stored->shape[0]) {
    throw FileError(path(), "tensor d2t is not a whole list of 64-bit integers, at most one for each token");
  }
  std::vector<std::int64_t> values(stored->shape[0]);
  std::memcpy(values.data(), stored->bytes.data(), stored->bytes.size());
  for (const std::int64_t value : values) {
    const std::int64_t offset = gguf() != nullptr ? 0 : std::ssize(head_tokens_);
    if (value < -offset || value >= config_.vocabulary - offset) {
      throw FileError(path(), fmt::format("tensor d2t leads row {} outside the vocabulary", head_tokens_.size()));
    }
    head_tokens_.push_back(static_cast<std::int32_t>(value + offset));
  }
}

}  // namespace outrider
