#include "model/checkpoint/config.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/gguf.h"
#include "formats/json_object.h"
#include "model/checkpoint/settings.h"
#include "ops/experts.h"

namespace outrider {
namespace {

constexpr const char* kIsDraft = "this is a draft, not a model; name its model, and give this with --draft";

std::vector<Mixer> periodic_layers(int count, int attention_interval) {
  std::vector<Mixer> layers(count, Mixer::DeltaNet);
  for (int i = attention_interval - 1; i < count; i += attention_interval) layers[i] = Mixer::Attention;
  return layers;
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
  require(!config.is_hybrid() || config.delta.value_heads % config.delta.key_heads == 0,
          fmt::format("{} value heads cannot share {} key heads", config.delta.value_heads, config.delta.key_heads));
  require(config.active_experts <= config.experts,
          fmt::format("{} of {} experts cannot be active", config.active_experts, config.experts));
  require(std::ranges::count(config.layers, Mixer::Attention) > 0, "a model without attention is not supported");
  return config;
}

std::vector<Mixer> read_layers(const Gguf& gguf, const Settings<Gguf>& settings, int count) {
  const auto recurrent = gguf.integers(settings.key("attention.recurrent_layers"));
  auto layers = periodic_layers(count, settings.size("full_attention_interval", kMaxCount, 4));
  if (recurrent.empty()) return layers;
  if (recurrent.size() < layers.size()) settings.fail("attention.recurrent_layers", "does not list every layer");
  for (int i = 0; i < count; ++i) layers[i] = recurrent[i] != 0 ? Mixer::DeltaNet : Mixer::Attention;
  return layers;
}

std::vector<Mixer> read_layers(const JsonObject& text, const Settings<JsonObject>& settings, int count) {
  const auto types = text.strings("layer_types");
  auto layers = periodic_layers(count, settings.size("full_attention_interval", kMaxCount, 4));
  if (types.empty()) return layers;
  if (types.size() != layers.size()) settings.fail("layer_types", "does not list num_hidden_layers layers");
  for (int i = 0; i < count; ++i) {
    if (types[i] != "linear_attention" && types[i] != "full_attention") {
      settings.fail("layer_types", fmt::format("holds \"{}\", which is not supported", types[i]));
    }
    layers[i] = types[i] == "linear_attention" ? Mixer::DeltaNet : Mixer::Attention;
  }
  return layers;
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

std::string read_architecture(const JsonObject& file) {
  if (file.has("dflash_config") || file.has("speculators_model_type")) throw FileError(file.path(), kIsDraft);
  const std::string_view type = file.string("model_type").value_or("");
  if (type == "qwen3_5" || type == "qwen3_5_text") return "qwen35";
  if (type == "qwen3_5_moe" || type == "qwen3_5_moe_text") return "qwen35moe";
  if (type == "llama") return "llama";
  throw FileError(file.path(),
                  fmt::format("the architecture \"{}\" is not supported (qwen3_5, qwen3_5_moe and llama are)", type));
}

// Older files keep these beside the other keys, and newer ones in an object of their own.
void read_rotation(const JsonObject& text, ModelConfig& config) {
  const Settings outer(text);
  config.rope_base = outer.positive("rope_theta", 10'000);
  double share = outer.positive("partial_rotary_factor", config.is_hybrid() ? 0.25 : 1);
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const auto object = text.object(key);
    if (!object) continue;
    const Settings inner(*object);
    inner.expect_string("rope_type", {"default"}, "rope scaling");
    inner.expect_string("type", {"default", "mrope"}, "rope scaling");
    config.rope_base = inner.positive("rope_theta", config.rope_base);
    share = inner.positive("partial_rotary_factor", share);
  }
  if (share > 1) outer.fail("partial_rotary_factor", "is more than 1");
  config.attention.rotary_size = static_cast<int>(config.attention.head_size * share);
}

// Each tensor shows its own format. This refuses what would change the meaning of tensors that look right.
void check_quantisation(const JsonObject& file) {
  const auto quantisation = file.object("quantization_config");
  if (!quantisation) return;
  constexpr std::array<std::string_view, 4> kMethods = {"modelopt", "compressed-tensors", "fp8", "mxfp8"};
  const std::string_view method = quantisation->string("quant_method").value_or("modelopt");
  if (std::ranges::count(kMethods, method) == 0) {
    throw FileError(file.path(),
                    fmt::format("quantised safetensors ({}) are not supported (NVFP4, FP8 and MXFP8 are)", method));
  }
  if (const auto transforms = quantisation->object("transform_config"); transforms && !transforms->keys().empty()) {
    throw FileError(file.path(), "transform_config: rotated weights are not supported");
  }
}

}  // namespace

void check_attention(const ops::AttentionShape& attention, const std::filesystem::path& path) {
  const auto require = [&](bool holds, const std::string& problem) {
    if (!holds) throw FileError(path, problem);
  };
  require(attention.head_size == 64 || attention.head_size == 128 || attention.head_size == 256,
          fmt::format("attention heads of size {} are not supported (64, 128 and 256 are)", attention.head_size));
  require(attention.heads % attention.kv_heads == 0,
          fmt::format("{} query heads cannot share {} key-value heads", attention.heads, attention.kv_heads));
  require(attention.rotary_size > 0 && attention.rotary_size % 2 == 0 && attention.rotary_size <= attention.head_size,
          fmt::format("{} of a head's {} dimensions cannot be rotated", attention.rotary_size, attention.head_size));
}

// Rounded where transformers rounds: at long positions the last bit shows in the angle.
std::vector<float> rotation_frequencies(int size, double base) {
  std::vector<float> frequencies;
  for (int i = 0; i < size; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(size);
    frequencies.push_back(1.0F / static_cast<float>(std::pow(base, exponent)));
  }
  return frequencies;
}

ModelConfig read_config(const Gguf& gguf) {
  ModelConfig config{.architecture = std::string(gguf.string("general.architecture").value_or(""))};
  if (config.architecture == "dflash") throw FileError(gguf.path(), kIsDraft);
  if (config.architecture == "clip") throw FileError(gguf.path(), "this is a model's vision part, not the model");
  if (config.architecture != "qwen35" && config.architecture != "qwen35moe" && config.architecture != "llama") {
    throw FileError(
        gguf.path(),
        fmt::format("the architecture \"{}\" is not supported (qwen35, qwen35moe and llama are)", config.architecture));
  }
  const Settings settings(gguf, config.architecture + ".");
  settings.expect_string("rope.scaling.type", {"none"}, "rope scaling");
  settings.expect_number("rope.scale_linear", 1);
  if (gguf.tensors().contains("rope_freqs.weight")) {
    throw FileError(gguf.path(), "rope scaling (tensor rope_freqs.weight) is not supported");
  }
  config.width = settings.size("embedding_length", kMaxWidth);
  config.vocabulary = read_vocabulary_rows(gguf);
  config.context = settings.size("context_length", kMaxContext);
  config.epsilon = static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon", 1e-6));
  config.rope_base = settings.positive("rope.freq_base", 10'000);
  config.tied_head = !gguf.tensors().contains("output.weight");

  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("attention.head_count", kMaxCount);
  attention.kv_heads = settings.size("attention.head_count_kv", kMaxCount, attention.heads);
  attention.head_size = settings.size("attention.key_length", kMaxWidth, config.width / attention.heads);
  settings.expect_number("attention.value_length", attention.head_size);
  attention.rotary_size = settings.size("rope.dimension_count", kMaxWidth, attention.head_size);
  attention.rotate_neighbours = !config.is_hybrid();  // the converter permutes a llama's query and key rows
  attention.gated = config.is_hybrid();

  const int blocks = settings.size("block_count", kMaxCount);
  if (config.is_hybrid()) {
    const bool lists_mtp = gguf.integer(settings.key("nextn_predict_layers")).value_or(0) != 0;
    if (lists_mtp) settings.expect_number("nextn_predict_layers", 1);
    config.layers = read_layers(gguf, settings, lists_mtp ? blocks - 1 : blocks);
    config.has_mtp = gguf.tensors().contains(fmt::format("blk.{}.nextn.eh_proj.weight", config.layers.size()));
    settings.expect_number("ssm.conv_kernel", ops::kConvolutionWidth);
    settings.expect_number("ssm.state_size", ops::kDeltaHeadSize);
    config.delta = {.key_heads = settings.size("ssm.group_count", kMaxCount),
                    .value_heads = settings.size("ssm.time_step_rank", kMaxCount),
                    .tiled_heads = true};
    settings.expect_number("ssm.inner_size", config.delta.value_heads * ops::kDeltaHeadSize);
  } else {
    config.layers = periodic_layers(blocks, 1);
  }
  if (config.architecture == "qwen35moe") {
    config.experts = settings.size("expert_count", ops::kMaxExperts);
    config.active_experts = settings.size("expert_used_count", ops::kMaxActiveExperts);
    config.expert_width = settings.size("expert_feed_forward_length", kMaxWidth);
    config.feed_forward = settings.size("expert_shared_feed_forward_length", kMaxWidth);
  } else {
    settings.expect_number("expert_count", 0);
    config.feed_forward = settings.size("feed_forward_length", kMaxWidth);
  }
  return checked(std::move(config), gguf.path());
}

ModelConfig read_config(const JsonObject& file, const StoredTensors& tensors) {
  ModelConfig config{.architecture = read_architecture(file)};
  check_quantisation(file);
  const auto has_weight = [&](const std::string& layer) {
    return tensors.contains(layer + ".weight") || tensors.contains(layer + ".weight_packed");
  };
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
  config.tied_head = may_tie && !has_weight("lm_head");

  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("num_attention_heads", kMaxCount);
  attention.kv_heads = settings.size("num_key_value_heads", kMaxCount, attention.heads);
  attention.head_size = settings.size("head_dim", kMaxWidth, config.is_hybrid() ? 256 : config.width / attention.heads);
  attention.gated = config.is_hybrid();
  read_rotation(text, config);

  const int layers = settings.size("num_hidden_layers", kMaxCount);
  if (config.is_hybrid()) {
    config.layers = read_layers(text, settings, layers);
    config.has_mtp = has_weight("mtp.fc");  // fine-tunes drop the tensors and keep the key
    settings.expect_flag("attn_output_gate", true);
    settings.expect_string("output_gate_type", {"silu", "swish"}, "gate");
    settings.expect_number("linear_conv_kernel_dim", ops::kConvolutionWidth);
    settings.expect_number("linear_key_head_dim", ops::kDeltaHeadSize);
    settings.expect_number("linear_value_head_dim", ops::kDeltaHeadSize);
    config.delta = {.key_heads = settings.size("linear_num_key_heads", kMaxCount),
                    .value_heads = settings.size("linear_num_value_heads", kMaxCount)};
  } else {
    config.layers = periodic_layers(layers, 1);
  }
  if (config.architecture == "qwen35moe") {
    if (text.has("mlp_only_layers")) settings.fail("mlp_only_layers", "is not empty, which is not supported");
    config.experts = settings.size("num_experts", ops::kMaxExperts);
    config.active_experts = settings.size("num_experts_per_tok", ops::kMaxActiveExperts);
    config.expert_width = settings.size("moe_intermediate_size", kMaxWidth);
    config.feed_forward = settings.size("shared_expert_intermediate_size", kMaxWidth);
  } else {
    config.feed_forward = settings.size("intermediate_size", kMaxWidth);
  }
  return checked(std::move(config), file.path());
}

}  // namespace outrider
