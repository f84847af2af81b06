#include "model/checkpoint/settings.h"

namespace outrider {

void read_decoder(const Settings<Gguf>& settings, int context, DecoderConfig& config) {
  config.width = settings.size("embedding_length", kMaxWidth);
  config.epsilon = static_cast<float>(settings.positive("attention.layer_norm_rms_epsilon", 1e-6));
  config.rope = read_rope(settings, context);
  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("attention.head_count", kMaxCount);
  attention.kv_heads = settings.size("attention.head_count_kv", kMaxCount, attention.heads);
  attention.head_size = settings.size("attention.key_length", kMaxWidth, config.width / attention.heads);
  settings.expect_number("attention.value_length", attention.head_size);
  attention.rotary_size = settings.size("rope.dimension_count", kMaxWidth, attention.head_size);
}

void read_decoder(const Settings<JsonObject>& settings, int context, int usual_head, DecoderConfig& config) {
  settings.expect_flag("attention_bias", false);
  settings.expect_string("hidden_act", {"silu", "swish"}, "activation");
  config.width = settings.size("hidden_size", kMaxWidth);
  config.epsilon = static_cast<float>(settings.positive("rms_norm_eps", 1e-6));
  config.rope = read_rope(settings, context);
  ops::AttentionShape& attention = config.attention;
  attention.heads = settings.size("num_attention_heads", kMaxCount);
  attention.kv_heads = settings.size("num_key_value_heads", kMaxCount, attention.heads);
  if (usual_head == 0) usual_head = config.width / attention.heads;
  attention.rotary_size = attention.head_size = settings.size("head_dim", kMaxWidth, usual_head);
}

std::vector<bool> read_layer_types(const Settings<JsonObject>& settings, std::size_t layers, std::string_view other,
                                   bool is_sparse) {
  std::vector<bool> result;
  for (const std::string_view type : settings.strings("layer_types")) {
    // transformers has renamed a sparse model's layers twice.
    const bool is_renamed = is_sparse && (type == "qwen_sparse_attention" || type == "indexed_attention");
    if (type != other && type != "full_attention" && !is_renamed) {
      settings.fail("layer_types", fmt::format("holds \"{}\", which is not supported", type));
    }
    result.push_back(type == other);
  }
  if (result.empty() || result.size() == layers) return result;
  settings.fail("layer_types", "does not list num_hidden_layers layers");
}

void refuse_unknown_keys(const Settings<JsonObject>& settings) {
  // clang-format off
  static const std::set<std::string_view> kMathematics = {
      "act", "activation", "alibi", "attention", "attn", "bias", "clamp", "clip", "conv", "embedding", "expert",
      "experts", "gate", "gating", "hadamard", "hc", "head", "heads", "indexer", "layer", "layernorm", "layers", "linear",
      "logit", "logits", "lora", "moe", "multiplier", "norm", "ple", "residual", "rope", "rotary", "rotation", "router",
      "scalar", "scale", "scaling", "sink", "sinks", "softcap", "softcapping", "sparse", "window"};
  // These words mark training, a library's own settings, and parts that cannot change the text.
  static const std::set<std::string_view> kHarmless = {
      "", "dropout", "dtype", "id", "image", "implementation", "init", "keep", "loss", "mtp", "nextn", "video", "vision"};
  // clang-format on
  settings.refuse_unknown_keys([&](std::string_view key) {
    bool matters = false;
    for (std::size_t begin = 0, end = 0; begin < key.size(); begin = end + 1) {
      end = std::min(key.find('_', begin), key.size());
      if (kHarmless.contains(key.substr(begin, end - begin))) return false;
      matters |= kMathematics.contains(key.substr(begin, end - begin));
    }
    return matters && settings.source().is_set(key);
  });
}

void check_decoder(const DecoderConfig& config, const std::filesystem::path& path) {
  for (const int width : {config.width, config.feed_forward, config.expert_width}) {
    require(width % 32 == 0, path, fmt::format("a layer width of {} is not supported (multiples of 32 are)", width));
  }
  const ops::AttentionShape& shape = config.attention;
  require(shape.head_size == 64 || shape.head_size == 128 || shape.head_size == 256, path,
          fmt::format("attention heads of size {} are not supported (64, 128 and 256 are)", shape.head_size));
  require(shape.heads % shape.kv_heads == 0, path,
          fmt::format("{} query heads cannot share {} key-value heads", shape.heads, shape.kv_heads));
  require(shape.rotary_size > 0 && shape.rotary_size % 2 == 0 && shape.rotary_size <= shape.head_size, path,
          fmt::format("{} of a head's {} dimensions cannot be rotated", shape.rotary_size, shape.head_size));
  require(config.delta.key_heads == 0 || config.delta.value_heads % config.delta.key_heads == 0, path,
          fmt::format("{} value heads cannot share {} key heads", config.delta.value_heads, config.delta.key_heads));
  require(config.active_experts <= config.experts, path,
          fmt::format("{} of {} experts cannot be active", config.active_experts, config.experts));
}

Dimensions dimensions(const DecoderConfig& config) {
  const int attended = config.attention.heads * config.attention.head_size;
  std::int64_t table_rows = 0;
  for (std::size_t head = 0; head < config.ngram.head_rows.size(); ++head) {
    table_rows = std::max(table_rows, config.ngram.head_offsets[head] + config.ngram.head_rows[head]);
  }
  return {.width = config.width,
          .vocabulary = config.vocabulary,
          .head_rows = config.vocabulary,
          .head_size = config.attention.head_size,
          .queries = config.attention.gated ? 2 * attended : attended,
          .keys = config.attention.kv_heads * config.attention.head_size,
          .attended = attended,
          .channels = (2 * config.delta.key_heads + config.delta.value_heads) * ops::kDeltaHeadSize,
          .delta_values = config.delta.value_heads * ops::kDeltaHeadSize,
          .value_heads = config.delta.value_heads,
          .delta_head = ops::kDeltaHeadSize,
          .kernel = ops::kConvolutionWidth,
          .inner = config.feed_forward,
          .experts = config.experts,
          .expert_inner = config.expert_width,
          .key_heads = config.delta.key_heads,
          .streams = config.streams.count,
          .residual = config.residual_width(),
          .stream_rank = config.streams.rank,
          .index_queries = config.indexer.heads * config.indexer.head_size,
          .index_head = config.indexer.head_size,
          .ngram_values = config.ngram.heads() * config.ngram.head_width,
          .ngram_kernel = config.ngram.kernel,
          .table_columns = config.ngram.head_width,
          .table_rows = table_rows};
}

}  // namespace outrider
