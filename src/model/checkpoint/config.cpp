#include "model/checkpoint/config.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "model/checkpoint/architecture.h"
#include "model/checkpoint/model_files.h"

namespace outrider {
namespace {

constexpr const char* kIsDraft = "this is a draft, not a model; name its model, and give this with --draft";

constexpr std::array kArchitectures = {&kQwen35, &kQwen35Moe, &kLlama};

const Architecture& find_architecture(std::string_view Architecture::* key, std::string_view name,
                                      const std::filesystem::path& path) {
  std::vector<std::string_view> known;
  for (const Architecture* architecture : kArchitectures) {
    if (known.emplace_back(architecture->*key) == name) return *architecture;
  }
  throw FileError(path, fmt::format("the architecture \"{}\" is not supported ({} are)", name, fmt::join(known, ", ")));
}

// What the operators need of the shapes.
ModelConfig checked(ModelConfig config, const std::filesystem::path& path) {
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) throw FileError(path, problem);
  };
  for (const int width : {config.width, config.feed_forward, config.expert_width}) {
    require(width % 32 == 0, fmt::format("a layer width of {} is not supported (multiples of 32 are)", width));
  }
  check_attention(config.attention, path);
  require(config.delta.key_heads == 0 || config.delta.value_heads % config.delta.key_heads == 0,
          fmt::format("{} value heads cannot share {} key heads", config.delta.value_heads, config.delta.key_heads));
  require(config.active_experts <= config.experts,
          fmt::format("{} of {} experts cannot be active", config.active_experts, config.experts));
  require(std::ranges::count(config.layers, Mixer::Attention) > 0, "a model without attention is not supported");
  return config;
}

int read_vocabulary_rows(const Gguf& gguf) {
  const auto embedding = gguf.tensors().find("token_embd.weight");
  if (embedding == gguf.tensors().end()) throw FileError(gguf.path(), "tensor token_embd.weight is missing");
  const auto& shape = embedding->second.shape;
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > kMaxVocabulary) {
    throw FileError(gguf.path(), fmt::format("token_embd.weight is not a matrix of 1 to {} rows", kMaxVocabulary));
  }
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

ModelConfig read_gguf(const Gguf& gguf) {
  const std::string_view name = gguf.string("general.architecture").value_or("");
  if (name == "dflash") throw FileError(gguf.path(), kIsDraft);
  if (name == "clip") throw FileError(gguf.path(), "this is a model's vision part, not the model");
  if (!gguf.tensors().contains("blk.0.attn_norm.weight") &&
      std::ranges::any_of(gguf.tensors(), [](const auto& entry) { return entry.first.ends_with(".eh_proj.weight"); })) {
    throw FileError(gguf.path(), "this is a model's MTP block; name the model, which finds this file beside it");
  }
  const Architecture& architecture = find_architecture(&Architecture::name, name, gguf.path());
  ModelConfig config{.architecture = std::string(name), .traits = architecture.traits};
  const Settings settings(gguf, config.architecture + ".");
  if (gguf.tensors().contains("rope_freqs.weight")) {
    throw FileError(gguf.path(), "rope scaling (tensor rope_freqs.weight) is not supported");
  }
  config.width = settings.size("embedding_length", kMaxWidth);
  config.vocabulary = read_vocabulary_rows(gguf);
  config.context = settings.size("context_length", kMaxContext);
  config.epsilon = static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon", 1e-6));
  config.rope = read_rope(settings, config.context);
  config.tied_head = !gguf.tensors().contains("output.weight");

  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("attention.head_count", kMaxCount);
  attention.kv_heads = settings.size("attention.head_count_kv", kMaxCount, attention.heads);
  attention.head_size = settings.size("attention.key_length", kMaxWidth, config.width / attention.heads);
  settings.expect_number("attention.value_length", attention.head_size);
  attention.rotary_size = settings.size("rope.dimension_count", kMaxWidth, attention.head_size);
  attention.rotate_neighbours = config.traits.gguf_interleaves_qk;
  attention.gated = config.traits.gated_attention;

  config.layers.assign(settings.size("block_count", kMaxCount), Mixer::Attention);
  architecture.read_gguf(settings, config);
  settings.expect_flag("attention.causal", true);
  settings.expect_number("attention.sliding_window", 0);
  settings.ignore({"vocab_size", "pooling_type"});
  // Ollama's files hold the vision tower too.
  settings.refuse_unknown_keys([](auto key) { return !key.starts_with("vision.") && !key.ends_with("_token_id"); });
  return checked(std::move(config), gguf.path());
}

ModelConfig read_json(const ModelFiles& files) {
  const JsonObject file(files.path() / "config.json");
  if (file.has("dflash_config") || file.has("speculators_model_type")) throw FileError(file.path(), kIsDraft);
  std::string_view type = file.string("model_type").value_or("");
  if (type.ends_with("_text")) type.remove_suffix(5);
  const Architecture& architecture = find_architecture(&Architecture::model_type, type, file.path());
  ModelConfig config{.architecture = std::string(architecture.name), .traits = architecture.traits};
  if (file.has("quantization") || (config.traits.norms_less_one && is_from_mlx(files))) {
    throw FileError(files.path(), "MLX checkpoints are not supported; use the model's original safetensors or a GGUF");
  }
  config.zero_points = read_quantisation(file);
  const JsonObject text = file.object("text_config").value_or(file);
  const Settings settings(text);
  settings.expect_flag("attention_bias", false);
  settings.expect_flag("mlp_bias", false);
  settings.expect_string("hidden_act", {"silu", "swish"}, "activation");
  config.width = settings.size("hidden_size", kMaxWidth);
  config.vocabulary = settings.size("vocab_size", kMaxVocabulary);
  config.context = settings.size("max_position_embeddings", kMaxContext);
  config.epsilon = static_cast<float>(settings.positive("rms_norm_eps", 1e-6));
  const bool may_tie = file.flag("tie_word_embeddings").value_or(text.flag("tie_word_embeddings").value_or(false));
  config.tied_head = may_tie && !files.holds("lm_head.weight");

  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("num_attention_heads", kMaxCount);
  attention.kv_heads = settings.size("num_key_value_heads", kMaxCount, attention.heads);
  const int usual_head = config.traits.head_size > 0 ? config.traits.head_size : config.width / attention.heads;
  attention.head_size = settings.size("head_dim", kMaxWidth, usual_head);
  attention.gated = config.traits.gated_attention;
  attention.rotary_size =
      static_cast<int>(attention.head_size * read_rotary_share(settings, config.traits.rotary_share));
  config.rope = read_rope(settings, config.context);
  if (file.has("text_config") && config.rope.factor == 1 && read_rope(Settings(file), config.context).factor != 1) {
    throw FileError(file.path(), "YaRN's keys stand outside text_config; move them into its rope_parameters");
  }

  config.layers.assign(settings.size("num_hidden_layers", kMaxCount), Mixer::Attention);
  architecture.read_json(settings, config);
  settings.expect_flag("is_causal", true);
  if (settings.flag("use_sliding_window") == false) settings.ignore({"sliding_window", "max_window_layers"});
  refuse_unknown_keys(settings);
  return checked(std::move(config), file.path());
}

}  // namespace

ModelConfig read_config(const ModelFiles& files) {
  return files.gguf() != nullptr ? read_gguf(*files.gguf()) : read_json(files);
}

TensorLayout tensor_layout(const ModelConfig& config) {
  TensorLayout layout{
      .sizes = layer_dimensions(config.width, config.attention, config.feed_forward),
      .parts = {Part::Embedding, Part::FinalNorm},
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
  Dimensions& sizes = layout.sizes;
  sizes.vocabulary = sizes.head_rows = config.vocabulary;
  sizes.value_heads = config.delta.value_heads;
  sizes.delta_head = ops::kDeltaHeadSize;
  sizes.delta_values = sizes.value_heads * sizes.delta_head;
  sizes.channels = 2 * config.delta.key_heads * sizes.delta_head + sizes.delta_values;
  sizes.kernel = ops::kConvolutionWidth;
  sizes.experts = config.experts;
  sizes.expert_inner = config.expert_width;
  sizes.inputs = 2 * config.width;
  if (!config.tied_head) layout.parts.insert(Part::LmHead);
  std::vector<Mixer> mixers = config.layers;
  if (config.has_mtp) mixers.push_back(Mixer::Attention);
  for (const Mixer mixer : mixers) {
    std::set<Part>& parts = layout.layers.emplace_back();
    parts = config.experts > 0 ? std::set{Part::Norms, Part::Moe, Part::Experts} : std::set{Part::Norms, Part::Dense};
    parts.insert(mixer == Mixer::Attention ? Part::Attention : Part::DeltaNet);
    if (mixer == Mixer::Attention && config.traits.qk_norms) parts.insert(Part::QkNorms);
  }
  if (config.has_mtp) layout.layers.back().insert(Part::Mtp);
  return layout;
}

}  // namespace outrider
