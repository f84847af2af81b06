#include "model/checkpoint/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "model/checkpoint/architecture.h"
#include "model/checkpoint/model_files.h"

namespace outrider {
namespace {

constexpr const char* kIsDraft = "this is a draft, not a model; name its model, and give this with --draft";

constexpr std::array kArchitectures = {&kQwen35, &kQwen35Moe, &kQwen3Next, &kQwen4Exp, &kQwen4Moe, &kQwen4, &kLlama};

// Finds the architecture, and starts the configuration from its traits.
const Architecture& start_config(std::string_view Architecture::* key, std::string_view name,
                                 const std::filesystem::path& path, ModelConfig& config) {
  std::vector<std::string_view> known;
  for (const Architecture* architecture : kArchitectures) {
    if (key == &Architecture::name && architecture->read_gguf == nullptr) continue;
    if (known.emplace_back(architecture->*key) != name) continue;
    config.architecture = architecture->name;
    config.traits = architecture->traits;
    config.attention.gated = config.traits.gated_attention;
    return *architecture;
  }
  throw FileError(path, fmt::format("the architecture \"{}\" is not supported ({} are)", name, fmt::join(known, ", ")));
}

int read_vocabulary_rows(const Gguf& gguf) {
  const auto embedding = gguf.tensors().find("token_embd.weight");
  if (embedding == gguf.tensors().end()) throw FileError(gguf.path(), "tensor token_embd.weight is missing");
  const auto& shape = embedding->second.shape;
  require(shape.size() == 2 && shape[0] >= 1 && shape[0] <= kMaxVocabulary, gguf.path(),
          fmt::format("token_embd.weight is not a matrix of 1 to {} rows", kMaxVocabulary));
  return static_cast<int>(shape[0]);
}

// MLX moves the prefix and transposes the convolutions. It may also add the 1 to the norms, which no header shows.
bool is_from_mlx(const ModelFiles& files) {
  return std::ranges::any_of(files.safetensors()->tensors(), [](const auto& entry) {
    const auto& [name, tensor] = entry;
    return name.starts_with("language_model.model.layers.") ||
           (name.ends_with("linear_attn.conv1d.weight") && tensor.shape.size() == 3 && tensor.shape[2] == 1);
  });
}

void read_gguf(const Gguf& gguf, ModelConfig& config) {
  const std::string_view name = gguf.string("general.architecture").value_or("");
  if (name == "dflash") throw FileError(gguf.path(), kIsDraft);
  if (name == "clip") throw FileError(gguf.path(), "this is a model's vision part, not the model");
  if (!gguf.tensors().contains("blk.0.attn_norm.weight") && !gguf.tensors().contains("blk.0.hc_attn_norm.weight") &&
      std::ranges::any_of(gguf.tensors(), [](const auto& entry) { return entry.first.ends_with(".eh_proj.weight"); })) {
    throw FileError(gguf.path(), "this is a model's MTP block; name the model, which finds this file beside it");
  }
  const Architecture& architecture = start_config(&Architecture::name, name, gguf.path(), config);
  const Settings settings(gguf, config.architecture + ".");
  require(!gguf.tensors().contains("rope_freqs.weight"), gguf.path(),
          "rope scaling (tensor rope_freqs.weight) is not supported");
  config.vocabulary = read_vocabulary_rows(gguf);
  config.context = settings.size("context_length", kMaxContext);
  config.tied_head = !gguf.tensors().contains("output.weight");
  read_decoder(settings, config.context, config);
  config.attention.rotate_neighbours = config.traits.gguf_interleaves_qk;
  config.layers.assign(settings.size("block_count", kMaxCount), Mixer::Attention);
  architecture.read_gguf(settings, config);
  settings.expect_flag("attention.causal", true);
  settings.expect_number("attention.sliding_window", 0);
  settings.ignore({"vocab_size", "pooling_type"});
  // Ollama's files hold the vision tower too.
  settings.refuse_unknown_keys([](auto key) { return !key.starts_with("vision.") && !key.ends_with("_token_id"); });
}

void read_json(const ModelFiles& files, ModelConfig& config) {
  const JsonObject file(files.path() / "config.json");
  if (file.has("dflash_config") || file.has("speculators_model_type")) throw FileError(file.path(), kIsDraft);
  std::string_view type = file.string("model_type").value_or("");
  if (type.ends_with("_text")) type.remove_suffix(5);
  const Architecture& architecture = start_config(&Architecture::model_type, type, file.path(), config);
  if (file.has("quantization") || (config.traits.norms_less_one && is_from_mlx(files))) {
    throw FileError(files.path(), "MLX checkpoints are not supported; use the model's original safetensors or a GGUF");
  }
  config.zero_points = read_quantisation(file);
  const JsonObject text = file.object("text_config").value_or(file);
  const Settings settings(text);
  settings.expect_flag("mlp_bias", false);
  config.vocabulary = settings.size("vocab_size", kMaxVocabulary);
  config.context = settings.size("max_position_embeddings", kMaxContext);
  const bool may_tie = file.flag("tie_word_embeddings").value_or(text.flag("tie_word_embeddings").value_or(false));
  config.tied_head = may_tie && !files.holds("lm_head.weight");
  read_decoder(settings, config.context, config.traits.head_size, config);
  const double share = read_rotary_share(settings, config.traits.rotary_share);
  config.attention.rotary_size = static_cast<int>(config.attention.head_size * share);
  require(config.rope.factor != 1 || read_rope(Settings(file), config.context).factor == 1, file.path(),
          "YaRN's keys stand outside text_config; move them into its rope_parameters");

  config.layers.assign(settings.size("num_hidden_layers", kMaxCount), Mixer::Attention);
  architecture.read_json(settings, config);
  if (config.ngram.layer >= 0) read_ngram_hash(files.tensors(), files.path(), file, config);
  settings.expect_flag("is_causal", true);
  if (settings.flag("use_sliding_window") == false) settings.ignore({"sliding_window", "max_window_layers"});
  refuse_unknown_keys(settings);
}

}  // namespace

ModelConfig read_config(const ModelFiles& files) {
  ModelConfig config;
  files.gguf() != nullptr ? read_gguf(*files.gguf(), config) : read_json(files, config);
  check_decoder(config, files.path());
  if (config.streams.count > 0) check_qwen4(config, files.path());
  require(std::ranges::count(config.layers, Mixer::Attention) > 0, files.path(),
          "a model without attention is not supported");
  return config;
}

TensorLayout tensor_layout(const ModelConfig& config) {
  const bool has_streams = config.streams.count > 0;
  TensorLayout layout{
      .sizes = dimensions(config),
      .parts = {Part::Embedding, has_streams ? Part::FinalStreams : Part::FinalNorm},
      .norms_less_one = config.traits.norms_less_one,
      .zero_points = config.zero_points,
      // These are the vision tower, tables that are computed anyway, and MTP's copies of the embedding and LM head.
      .skipped = {"visual.", "v.", "mm.", ".rotary_emb.inv_freq", "mtp.embed_tokens.", "mtp.lm_head.",
                  "mtp.shared_head.head.", fmt::format("blk.{}.nextn.embed_tokens.", config.layers.size()),
                  fmt::format("blk.{}.nextn.shared_head_head.", config.layers.size())},
      .refusal = fmt::format("has no place in a {} model of this configuration", config.architecture)};
  for (int spare = 1; spare < config.mtp_layers; ++spare) {
    layout.skipped.push_back(fmt::format("blk.{}.", config.layers.size() + spare));
    layout.skipped.push_back(fmt::format("mtp.layers.{}.", spare));
  }
  layout.sizes.inputs = 2 * config.width;
  if (!config.tied_head) layout.parts.insert(Part::LmHead);
  std::vector<Mixer> mixers = config.layers;
  if (config.has_mtp) mixers.push_back(Mixer::Attention);
  for (const Mixer mixer : mixers) {
    std::set<Part>& parts = layout.layers.emplace_back();
    parts = config.experts > 0 ? std::set{Part::Moe, Part::Experts} : std::set{Part::Dense};
    parts.insert(has_streams ? Part::Streams : Part::Norms);
    parts.insert(mixer == Mixer::Attention ? Part::Attention : Part::DeltaNet);
    if (mixer == Mixer::Attention && config.traits.qk_norms) parts.insert(Part::QkNorms);
    if (mixer == Mixer::Attention && config.indexer.heads > 0) parts.insert(Part::Indexer);
  }
  if (config.has_mtp) {
    layout.layers.back().insert({Part::Mtp, has_streams ? Part::StreamMtp : Part::PlainMtp});
    if (!config.mtp_has_indexer) layout.layers.back().erase(Part::Indexer);
  }
  if (config.ngram.layer >= 0) {
    layout.layers[config.ngram.layer].insert(Part::Ngram);
    for (const std::string_view name : kNgramHashTensors) {
      layout.skipped.push_back(fmt::format("layers.{}.{}", config.ngram.layer, name));
    }
  }
  return layout;
}

}  // namespace outrider
