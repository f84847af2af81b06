#include "model/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>

#include "formats/companions.h"
#include "model/checkpoint/settings.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;

std::optional<JsonObject> read_if_present(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable) ? std::optional(JsonObject(path)) : std::nullopt;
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

Checkpoint::Checkpoint(const fs::path& location, std::optional<double> rope_scale)
    : ModelFiles(location), config_(read_config(*this)) {
  Rope& rope = config_.rope;
  if (rope_scale && *rope_scale != rope.factor) {
    rope.factor = *rope_scale;
    rope.attention_factor.reset();
    config_.context = rope.original_context;
  }
  const double stretched = std::min<double>(rope.factor * rope.original_context, kMaxContext);
  config_.context = std::max(config_.context, static_cast<int>(stretched));
  look_for_mtp();
  expect(tensor_layout(config_));
  if (config_.traits.may_have_mtp && !config_.has_mtp) find_mtp_companion();
  if (gguf() != nullptr) {
    read_stop_tokens(*gguf());
  } else {
    read_stop_tokens(path());
  }
}

void Checkpoint::look_for_mtp() {
  const std::string block = fmt::format("blk.{}.", config_.layers.size());
  config_.has_mtp = config_.traits.may_have_mtp &&
                    (holds("mtp.fc.weight") || holds("mtp.fc_hidden.weight") || holds(block + "nextn.eh_proj.weight"));
  config_.mtp_has_indexer =
      config_.has_mtp && config_.indexer.heads > 0 && (gguf() == nullptr || holds(block + "indexer.q_proj.weight"));
}

// The model runs without MTP, so a companion that does not fit is only reported.
void Checkpoint::find_mtp_companion() {
  std::vector<fs::path> files;
  if (gguf() != nullptr) {
    files = mtp_companions(path());
  } else {
    for (const std::string& name : file_names(path())) {
      if (is_mtp_shard(name)) files.push_back(path() / name);
    }
    if (const std::string& name = safetensors()->absent_mtp_shard(); !name.empty()) {
      why_no_mtp_ = fmt::format("{}, which the index names, is missing", name);
    }
  }
  for (const fs::path& file : files) {
    try {
      Checkpoint joined = *this;
      joined.add_companion(file, gguf() != nullptr ? fmt::format("blk.{}.", config_.layers.size()) : "mtp.");
      joined.look_for_mtp();
      if (!joined.config_.has_mtp) {
        throw FileError(file, fmt::format("it has no MTP block for a model of {} layers", config_.layers.size()));
      }
      joined.expect(tensor_layout(joined.config_));
      *this = std::move(joined);
      mtp_path_ = file;
      return;
    } catch (const FileError& error) {
      if (file != files.front()) continue;
      const std::string_view problem = error.what();
      why_no_mtp_ = fmt::format("{} cannot be used{}", file.filename().string(), problem.substr(problem.find(": ")));
    }
  }
}

std::vector<std::string> Checkpoint::notes() const {
  std::vector<std::string> lines;
  if (!mtp_path_.empty()) lines.push_back("the MTP weights are from " + mtp_path_.filename().string());
  if (config_.rope.factor > 1) {
    lines.push_back(fmt::format("YaRN stretches RoPE by {:g}, to {} tokens; this changes short texts too",
                                config_.rope.factor, config_.context));
  }
  if (gguf() != nullptr && !gguf()->has("tokenizer.chat_template") && !config_.traits.chat_template.empty()) {
    lines.emplace_back("the file has no chat template, so Qwen3.6's is used");
  }
  if (const std::string key = "qwen4exp.attention.compress_ratios"; gguf() != nullptr && gguf()->is_array(key)) {
    std::vector<std::int64_t> ratios = gguf()->integers(key);
    ratios.resize(config_.layers.size());
    if (std::ranges::count(ratios, config_.indexer.block) < std::ranges::count(config_.layers, Mixer::Attention)) {
      lines.push_back(
          fmt::format("the file marks its attention as dense, which is a converter's slip; blocks of {} are used",
                      config_.indexer.block));
    }
  }
  return lines;
}

void Checkpoint::read_stop_tokens(const Gguf& file) {
  for (const char* key : {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"}) {
    if (const auto token = file.integer(key)) add_stop_tokens({*token});
  }
  add_stop_tokens(file.integers("tokenizer.ggml.eos_token_ids"));  // Ollama's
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
