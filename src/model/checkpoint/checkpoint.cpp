#include "model/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "formats/json_object.h"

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

Checkpoint::Checkpoint(const fs::path& location) : ModelFiles(location), config_(read_config(*this)) {
  expect(tensor_layout(config_));
  if (gguf() != nullptr) {
    read_stop_tokens(*gguf());
  } else {
    read_stop_tokens(path());
  }
}

void Checkpoint::read_stop_tokens(const Gguf& file) {
  for (const char* key : {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"}) {
    if (const auto token = file.integer(key)) add_stop_tokens({*token});
  }
  // The converter keeps only one of the two tokens that end a Qwen reply.
  const auto tokens = file.strings("tokenizer.ggml.tokens");
  for (const std::string_view text : {"<|im_end|>", "<|endoftext|>"}) {
    const auto found = std::ranges::find(tokens, text);
    if (found != tokens.end()) add_stop_tokens({found - tokens.begin()});
  }
}

void Checkpoint::read_stop_tokens(const fs::path& folder) {
  if (const auto generation = read_if_present(folder / "generation_config.json")) {
    add_stop_tokens(generation->integers("eos_token_id"));
  }
  add_stop_tokens(read_end_of_turn(folder));
  const JsonObject file(folder / "config.json");
  add_stop_tokens(file.object("text_config").value_or(file).integers("eos_token_id"));
}

void Checkpoint::add_stop_tokens(const std::vector<std::int64_t>& tokens) {
  for (const std::int64_t token : tokens) {
    if (token >= 0 && token < config_.vocabulary && std::ranges::count(stop_tokens_, token) == 0) {
      stop_tokens_.push_back(static_cast<TokenId>(token));
    }
  }
}

}  // namespace outrider
