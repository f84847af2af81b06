#include "text/vocabulary.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "formats/gguf.h"
#include "formats/json_file.h"

namespace outrider {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kMaxTokens = 1 << 21;
constexpr const char* kGpt2Pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen2Pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                                      R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kQwen35Pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
                                       R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// GGUF's token types, from 1: normal, unknown, control, user-defined, unused.
TokenKind kind_of(std::int64_t gguf_type) {
  constexpr std::array kKinds = {TokenKind::Ordinary, TokenKind::Control, TokenKind::Control, TokenKind::Markup};
  return gguf_type >= 1 && gguf_type <= std::ssize(kKinds) ? kKinds[gguf_type - 1] : TokenKind::Unused;
}

bool is_padding(std::string_view token) {
  return token.size() > 5 && token.starts_with("[PAD") && token.ends_with(']') &&
         token.find_first_not_of("0123456789", 4) == token.size() - 1;
}

void require(bool supported, std::string_view what) {
  if (!supported) throw std::invalid_argument(fmt::format("{} is not supported", what));
}

void set_token(Vocabulary& vocabulary, std::int64_t id, const std::string& text, TokenKind kind) {
  require(id >= 0 && id < kMaxTokens, fmt::format("the token id {}", id));
  if (id >= std::ssize(vocabulary.tokens)) {
    vocabulary.tokens.resize(id + 1);
    vocabulary.kinds.resize(id + 1, TokenKind::Unused);
  }
  vocabulary.tokens[id] = text;
  vocabulary.kinds[id] = kind;
}

void set_added_token(Vocabulary& vocabulary, std::int64_t id, const Json& token) {
  for (const char* option : {"lstrip", "rstrip", "single_word"}) {
    require(!token.value(option, false), fmt::format("an added token with {}", option));
  }
  set_token(vocabulary, id, token.at("content"),
            token.value("special", false) ? TokenKind::Control : TokenKind::Markup);
}

// Receives nlohmann's SAX events. Tokens and merges go straight to the vocabulary, since a tree of them takes a second
// to build; the rest of the file becomes a tree.
class TokenizerFileReader {
 public:
  TokenizerFileReader(Json& rest, Vocabulary& vocabulary) : rest_(&rest), vocabulary_(&vocabulary) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  static bool binary(Json::binary_t& /*bytes*/) { return false; }
  bool number_unsigned(std::uint64_t value) {
    if (!inside("vocab")) return add(value);
    set_token(*vocabulary_, static_cast<std::int64_t>(value), key_, TokenKind::Ordinary);
    return true;
  }
  bool string(std::string& text) {
    if (!inside("merges")) return add(text);
    if (!in_pair_) vocabulary_->merges.emplace_back();
    std::string& merge = vocabulary_->merges.back();
    merge.append(merge.empty() ? "" : " ").append(text);
    return true;
  }
  bool key(std::string& name) {
    key_ = name;
    return true;
  }
  bool start_object(std::size_t /*size*/) { return add(Json::object()); }
  bool start_array(std::size_t /*size*/) {
    if (!inside("merges") || in_pair_) return add(Json::array());
    vocabulary_->merges.emplace_back();
    in_pair_ = true;
    return true;
  }
  bool end_object() { return end_array(); }
  bool end_array() {
    if (!std::exchange(in_pair_, false)) open_.pop_back();
    return true;
  }
  static bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& /*error*/) {
    throw std::invalid_argument(fmt::format("not valid JSON at byte {}", position));
  }

 private:
  [[nodiscard]] bool inside(std::string_view table) const {
    return open_.size() == 3 && open_[1].first == "model" && open_[2].first == table;
  }

  bool add(Json value) {
    require(!inside("vocab") && !inside("merges"), "this form of vocabulary");
    require(open_.size() < 64, "nesting more than 64 deep");
    Json* place = rest_;
    if (!open_.empty()) {
      Json& parent = *open_.back().second;
      place = parent.is_array() ? &parent.emplace_back() : &parent[key_];
    }
    *place = std::move(value);
    if (place->is_structured()) open_.emplace_back(key_, place);
    return true;
  }

  Json* rest_;
  Vocabulary* vocabulary_;
  std::vector<std::pair<std::string, Json*>> open_;  // with their keys
  std::string key_;
  bool in_pair_ = false;
};

// Returns whether the text is mapped to the byte alphabet.
bool read_pre_tokenizer(const Json& step, std::vector<std::string>& patterns) {
  const std::string type = step.at("type");
  bool byte_level = type == "ByteLevel";
  if (byte_level) {
    require(!step.value("add_prefix_space", false), "add_prefix_space");
    if (step.value("use_regex", true)) patterns.emplace_back(kGpt2Pattern);
  } else if (type == "Sequence") {
    for (const Json& inner : step.at("pretokenizers")) byte_level |= read_pre_tokenizer(inner, patterns);
  } else if (type == "Digits") {
    patterns.emplace_back(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
  } else {
    require(type == "Split" && step.at("behavior") == "Isolated" && step.at("pattern").contains("Regex"),
            fmt::format("the pre-tokenizer {}", type));
    patterns.push_back(step.at("pattern").at("Regex"));
  }
  return byte_level;
}

void read_tokenizer_file(const Json& file, Vocabulary& vocabulary) {
  const Json& model = file.at("model");
  require(model.value("type", "BPE") == "BPE" && !model.value("byte_fallback", false) &&
              !file.at("pre_tokenizer").is_null() &&
              read_pre_tokenizer(file.at("pre_tokenizer"), vocabulary.split_patterns),
          "a tokenizer other than byte-level BPE");
  require(!model.value("ignore_merges", false), "ignore_merges");
  if (const Json normalizer = file.value("normalizer", Json()); !normalizer.is_null()) {
    require(normalizer.at("type") == "NFC", "a normalizer other than NFC");
    vocabulary.nfc = true;
  }
  require(model.at("vocab").is_object() && model.at("merges").is_array(), "this form of vocabulary");
  for (const Json& token : file.value("added_tokens", Json::array()))
    set_added_token(vocabulary, token.at("id"), token);
}

void read_config_file(const Json& file, Vocabulary& vocabulary) {
  const Json added = file.value("added_tokens_decoder", Json::object());
  for (const auto& [id, token] : added.items()) set_added_token(vocabulary, Json::parse(id), token);
}

template <class Read>
void read_file(const std::filesystem::path& path, Read read) {
  try {
    read(path);
  } catch (const Json::exception& error) {
    throw FileError(path, fmt::format("not a tokenizer's file: {}", error.what()));
  } catch (const std::invalid_argument& error) {
    throw FileError(path, error.what());
  }
}

}  // namespace

Vocabulary read_vocabulary(const Gguf& file) {
  const std::string_view model = file.string("tokenizer.ggml.model").value_or("none");
  if (model != "gpt2") throw FileError(file.path(), fmt::format("its tokenizer is \"{}\", not byte-level BPE", model));
  Vocabulary vocabulary;
  const std::string_view pre = file.string("tokenizer.ggml.pre").value_or("");
  if (pre == "qwen35" || pre == "qwen2") {
    // GGUF has no key for the normaliser, but both families were trained with it.
    vocabulary.nfc = true;
    vocabulary.split_patterns = {pre == "qwen35" ? kQwen35Pattern : kQwen2Pattern};
  } else if (pre == "smollm") {
    vocabulary.split_patterns = {R"(\p{N})", kGpt2Pattern};
  } else if (pre == "gpt-2") {
    vocabulary.split_patterns = {kGpt2Pattern};
  } else {
    throw FileError(file.path(), fmt::format("its pre-tokenizer \"{}\" is not qwen35, qwen2, smollm or gpt-2", pre));
  }
  for (const std::string_view token : file.strings("tokenizer.ggml.tokens")) vocabulary.tokens.emplace_back(token);
  for (const std::string_view merge : file.strings("tokenizer.ggml.merges")) vocabulary.merges.emplace_back(merge);
  for (const std::int64_t type : file.integers("tokenizer.ggml.token_type")) vocabulary.kinds.push_back(kind_of(type));
  // Converters pad the list to the embedding's rows. Older ones, and Ollama's, mark that padding as added tokens.
  std::vector<std::string>& tokens = vocabulary.tokens;
  while (!tokens.empty() && tokens.size() == vocabulary.kinds.size()) {
    const TokenKind kind = vocabulary.kinds.back();
    if (kind != TokenKind::Unused && !(kind == TokenKind::Markup && is_padding(tokens.back()))) break;
    tokens.pop_back();
    vocabulary.kinds.pop_back();
  }
  return vocabulary;
}

Vocabulary read_vocabulary(const std::filesystem::path& folder) {
  Vocabulary vocabulary;
  read_file(folder / "tokenizer.json", [&](const std::filesystem::path& path) {
    Json rest;
    TokenizerFileReader reader(rest, vocabulary);
    Json::sax_parse(MappedFile(path).text(), &reader);
    read_tokenizer_file(rest, vocabulary);
  });
  const std::filesystem::path config = folder / "tokenizer_config.json";
  if (std::filesystem::exists(config)) {
    read_file(config, [&](const std::filesystem::path& path) { read_config_file(read_json(path), vocabulary); });
  }
  return vocabulary;
}

}  // namespace outrider
