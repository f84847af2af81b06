#include "model/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "formats/json_object.h"
#include "model/checkpoint/tensor_table.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;

std::optional<JsonObject> read_if_present(const fs::path& path) {
  std::error_code unreadable;
  if (!fs::exists(path, unreadable)) return std::nullopt;
  return JsonObject(path);
}

// The tokenizer's end token. Qwen's config.json names only the end of a document, and generation_config.json may be
// absent.
std::vector<std::int64_t> read_end_of_turn(const fs::path& folder) {
  const auto settings = read_if_present(folder / "tokenizer_config.json");
  if (!settings || !settings->has("eos_token")) return {};
  const auto text = settings->has_object("eos_token") ? settings->objects("eos_token").front().string("content")
                                                      : settings->string("eos_token");
  // This list spares reading the whole tokenizer, but newer files lack it.
  if (const auto added = settings->object("added_tokens_decoder")) {
    for (const std::string_view key : added->keys()) {
      std::int64_t id = -1;
      std::from_chars(key.begin(), key.end(), id);
      if (const auto token = added->object(key); token && token->string("content") == text) return {id};
    }
  }
  if (const auto tokenizer = read_if_present(folder / "tokenizer.json")) {
    for (const JsonObject& token : tokenizer->objects("added_tokens")) {
      if (token.string("content") == text) return token.integers("id");
    }
  }
  return {};
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path) : path_(path) {
  std::error_code unreadable;
  if (path.extension() == ".safetensors" && fs::is_regular_file(path, unreadable)) {
    path_ = path.has_parent_path() ? path.parent_path() : ".";
  }
  if (fs::is_directory(path_, unreadable)) {
    open_folder();
  } else {
    open_gguf();
  }
  TensorTable(*this).check();
}

void Checkpoint::open_gguf() {
  gguf_ = std::make_shared<const Gguf>(path_);
  path_ = gguf_->path();
  config_ = read_config(*gguf_);
  for (const char* key : {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"}) {
    if (const auto token = gguf_->integer(key)) add_stop_tokens({*token});
  }
  // The converter keeps only one of the two tokens that end a Qwen reply.
  const auto tokens = gguf_->strings("tokenizer.ggml.tokens");
  for (const std::string_view text : {"<|im_end|>", "<|endoftext|>"}) {
    const auto found = std::ranges::find(tokens, text);
    if (found != tokens.end()) add_stop_tokens({found - tokens.begin()});
  }
}

void Checkpoint::open_folder() {
  const auto file = read_if_present(path_ / "config.json");
  if (!file) throw FileError(path_, "the folder has no config.json; for a GGUF model, name the file itself");
  safetensors_ = std::make_shared<const Safetensors>(path_);
  config_ = read_config(*file, safetensors_->tensors());
  if (const auto generation = read_if_present(path_ / "generation_config.json")) {
    add_stop_tokens(generation->integers("eos_token_id"));
  }
  add_stop_tokens(read_end_of_turn(path_));
  add_stop_tokens(file->object("text_config").value_or(*file).integers("eos_token_id"));
}

void Checkpoint::add_stop_tokens(const std::vector<std::int64_t>& tokens) {
  for (const std::int64_t token : tokens) {
    if (token >= 0 && token < config_.vocabulary && std::ranges::count(stop_tokens_, token) == 0) {
      stop_tokens_.push_back(static_cast<TokenId>(token));
    }
  }
}

}  // namespace outrider
