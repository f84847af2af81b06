// Qwen3.5, 3.6 and 3.8: Gated DeltaNet layers with some gated attention between, and a dense FFN or experts. Qwen3-Next
// has the same mathematics.
#include "model/checkpoint/architecture.h"
#include "model/checkpoint/qwen_traits.h"
#include "ops/experts.h"

namespace outrider {
namespace {

// Its models differ in their templates, so none stands in.
constexpr Traits kNextTraits = [] {
  Traits traits = kQwenTraits;
  traits.may_have_tower = false;
  traits.chat_template = {};
  return traits;
}();

template <typename Source>
void read_interval(const Settings<Source>& settings, std::vector<Mixer>& layers) {
  const std::size_t interval = settings.size("full_attention_interval", kMaxCount, 4);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if ((i + 1) % interval != 0) layers[i] = Mixer::DeltaNet;
  }
}

template <typename Source>
int read_mtp_layers(const Settings<Source>& settings, std::string_view key, int limit) {
  return settings.integer(key).value_or(0) == 0 ? 0 : settings.size(key, limit);
}

void read_mixers(const Settings<Gguf>& settings, ModelConfig& config) {
  std::vector<Mixer>& layers = config.layers;
  config.mtp_layers = read_mtp_layers(settings, "nextn_predict_layers", static_cast<int>(layers.size()) - 1);
  layers.resize(layers.size() - config.mtp_layers);
  read_interval(settings, layers);
  // Ollama's files give a DeltaNet layer no KV heads.
  if (const std::string& key = settings.key("attention.head_count_kv"); settings.source().is_array(key)) {
    const auto heads = settings.source().integers(key);
    for (std::size_t i = 0; i < std::min(heads.size(), layers.size()) && std::ranges::count(heads, 0) > 0; ++i) {
      layers[i] = heads[i] == 0 ? Mixer::DeltaNet : Mixer::Attention;
    }
  }
  if (const auto recurrent = settings.integers("attention.recurrent_layers"); !recurrent.empty()) {
    if (recurrent.size() < layers.size()) settings.fail("attention.recurrent_layers", "does not list every layer");
    for (std::size_t i = 0; i < layers.size(); ++i) layers[i] = recurrent[i] != 0 ? Mixer::DeltaNet : Mixer::Attention;
  }
  settings.expect_number("ssm.conv_kernel", ops::kConvolutionWidth);
  settings.expect_number("ssm.state_size", ops::kDeltaHeadSize);
  config.delta = {.key_heads = settings.size("ssm.group_count", kMaxCount),
                  .value_heads = settings.size("ssm.time_step_rank", kMaxCount),
                  .tiled_heads = settings.flag("ssm.v_head_reordered").value_or(true)};
  settings.expect_number("ssm.inner_size", config.delta.value_heads * ops::kDeltaHeadSize);
}

void read_mixers(const Settings<JsonObject>& settings, ModelConfig& config) {
  read_interval(settings, config.layers);
  const bool is_qwen4 = config.streams.count > 0;
  const std::vector<bool> linear = read_layer_types(settings, config.layers.size(), "linear_attention", is_qwen4);
  for (std::size_t i = 0; i < linear.size(); ++i) config.layers[i] = linear[i] ? Mixer::DeltaNet : Mixer::Attention;
  config.mtp_layers = read_mtp_layers(settings, "mtp_num_hidden_layers", kMaxCount);
  settings.expect_flag("attn_output_gate", true);
  const bool is_sigmoid = is_qwen4 && settings.string("output_gate_type") == "sigmoid";
  if (!is_sigmoid) settings.expect_string("output_gate_type", {"silu", "swish"}, "gate");
  settings.expect_number("linear_conv_kernel_dim", ops::kConvolutionWidth);
  settings.expect_number("linear_key_head_dim", ops::kDeltaHeadSize);
  settings.expect_number("linear_value_head_dim", ops::kDeltaHeadSize);
  config.delta = {.key_heads = settings.size("linear_num_key_heads", kMaxCount),
                  .value_heads = settings.size("linear_num_value_heads", kMaxCount),
                  .sigmoid_gate = is_sigmoid};
}

void read_dense(const Settings<Gguf>& settings, ModelConfig& config) {
  read_mixers(settings, config);
  kLlama.read_gguf(settings, config);
}

void read_dense(const Settings<JsonObject>& settings, ModelConfig& config) {
  read_mixers(settings, config);
  config.feed_forward = settings.size("intermediate_size", kMaxWidth);
}

void read_moe(const Settings<Gguf>& settings, ModelConfig& config) {
  read_mixers(settings, config);
  config.experts = settings.size("expert_count", ops::kMaxExperts);
  config.active_experts = settings.size("expert_used_count", ops::kMaxActiveExperts);
  config.expert_width = settings.size("expert_feed_forward_length", kMaxWidth);
  const bool has_own_width = settings.has("expert_shared_feed_forward_length");
  config.feed_forward =
      settings.size(has_own_width ? "expert_shared_feed_forward_length" : "feed_forward_length", kMaxWidth);
  settings.expect_number("expert_gating_func", 1);  // softmax
  settings.expect_number("expert_weights_scale", 1);
  settings.expect_number("expert_shared_count", 1);
  settings.expect_flag("expert_weights_norm", true);
  // Ollama writes the second, but this architecture normalises the chosen experts' weights whatever it says.
  settings.ignore({"feed_forward_length", "norm_top_k_prob"});
}

void read_moe(const Settings<JsonObject>& settings, ModelConfig& config) {
  read_mixers(settings, config);
  if (settings.has("mlp_only_layers")) settings.fail("mlp_only_layers", "is not empty, which is not supported");
  settings.expect_number("decoder_sparse_step", 1);
  settings.expect_flag("norm_topk_prob", true);
  settings.ignore({"output_router_logits"});
  config.experts = settings.size("num_experts", ops::kMaxExperts);
  config.active_experts = settings.size("num_experts_per_tok", ops::kMaxActiveExperts);
  config.expert_width = settings.size("moe_intermediate_size", kMaxWidth);
  config.feed_forward = settings.size("shared_expert_intermediate_size", kMaxWidth);
}

// The converter leaves the value heads in their order.
void read_next(const Settings<Gguf>& settings, ModelConfig& config) {
  read_moe(settings, config);
  config.delta.tiled_heads = settings.flag("ssm.v_head_reordered").value_or(false);
}

}  // namespace

const Architecture kQwen35{"qwen35", "qwen3_5", kQwenTraits, read_dense, read_dense};
const Architecture kQwen35Moe{"qwen35moe", "qwen3_5_moe", kQwenTraits, read_moe, read_moe};
const Architecture kQwen3Next{"qwen3next", "qwen3_next", kNextTraits, read_next, read_moe};

}  // namespace outrider
