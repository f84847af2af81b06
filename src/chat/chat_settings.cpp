#include <algorithm>
#include <nlohmann/json.hpp>

#include "chat/chat_format.h"
#include "formats/json_file.h"
#include "model/checkpoint/checkpoint.h"

namespace outrider {
namespace {

using Json = nlohmann::json;

// A string, or an object that holds it under `key`.
std::string text_of(const Json& value, const char* key) {
  const Json text = value.is_object() ? value.value(key, Json()) : value;
  return text.is_string() ? text.get<std::string>() : "";
}

ChatSettings read_from_folder(const std::filesystem::path& folder) {
  const std::filesystem::path config_path = folder / "tokenizer_config.json";
  const Json config = std::filesystem::exists(config_path) ? read_json(config_path) : Json::object();
  ChatSettings settings{.bos_token = text_of(config.value("bos_token", Json()), "content"),
                        .eos_token = text_of(config.value("eos_token", Json()), "content")};
  if (const std::filesystem::path path = folder / "chat_template.jinja"; std::filesystem::exists(path)) {
    settings.chat_template = MappedFile(path).text();
    return settings;
  }
  // One template, or a list of named ones.
  for (const Json& entry : config.value("chat_template", Json())) {
    if (entry.is_string() || text_of(entry, "name") == "default") settings.chat_template = text_of(entry, "template");
  }
  return settings;
}

ChatSettings read_from_gguf(const Gguf& file, const Tokenizer& tokenizer, const Traits& family) {
  const auto spelling = [&](std::string_view key) {
    const auto id =
        static_cast<TokenId>(std::clamp<std::int64_t>(file.integer(key).value_or(-1), -1, tokenizer.size()));
    return std::string(tokenizer.token_bytes(id));
  };
  return {.chat_template = std::string(file.string("tokenizer.chat_template").value_or(family.chat_template)),
          .bos_token = spelling("tokenizer.ggml.bos_token_id"),
          .eos_token = spelling("tokenizer.ggml.eos_token_id")};
}

Sampling recommended_sampling(const Checkpoint& checkpoint) {
  // Many files state nothing, so what the makers publish for the family stands in.
  const Traits& family = checkpoint.config().traits;
  return {.top_k = family.top_k, .top_p = family.top_p};
}

}  // namespace

Tokenizer read_tokenizer(const Checkpoint& checkpoint) {
  const Vocabulary vocabulary =
      checkpoint.gguf() != nullptr ? read_vocabulary(*checkpoint.gguf()) : read_vocabulary(checkpoint.path());
  try {
    return Tokenizer(vocabulary);
  } catch (const std::runtime_error& error) {
    throw FileError(checkpoint.path(), error.what());
  }
}

ChatSettings read_chat_settings(const Checkpoint& checkpoint, const Tokenizer& tokenizer) {
  ChatSettings settings = checkpoint.gguf() != nullptr
                              ? read_from_gguf(*checkpoint.gguf(), tokenizer, checkpoint.config().traits)
                              : read_from_folder(checkpoint.path());
  settings.sampling = recommended_sampling(checkpoint);
  settings.generation = read_generation_config(checkpoint, settings.sampling);
  settings.stop_tokens = checkpoint.stop_tokens();
  return settings;
}

}  // namespace outrider
