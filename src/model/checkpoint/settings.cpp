#include "model/checkpoint/settings.h"

#include "formats/json_object.h"

namespace outrider {

std::vector<bool> read_layer_types(const Settings<JsonObject>& settings, std::size_t layers, std::string_view other) {
  std::vector<bool> result;
  for (const std::string_view type : settings.strings("layer_types")) {
    if (type != other && type != "full_attention") {
      settings.fail("layer_types", fmt::format("holds \"{}\", which is not supported", type));
    }
    result.push_back(type == other);
  }
  if (!result.empty() && result.size() != layers)
    settings.fail("layer_types", "does not list num_hidden_layers layers");
  return result;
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

Dimensions layer_dimensions(int width, const ops::AttentionShape& attention, int feed_forward) {
  const int attended = attention.heads * attention.head_size;
  return {.width = width,
          .head_size = attention.head_size,
          .queries = attention.gated ? 2 * attended : attended,
          .keys = attention.kv_heads * attention.head_size,
          .attended = attended,
          .inner = feed_forward};
}

}  // namespace outrider
