#include "model/checkpoint/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "model/checkpoint/settings.h"

namespace outrider {
namespace {

// Older files keep RoPE's keys beside the others, and newer ones in one of these objects.
constexpr std::array kRopeObjects = {"rope_parameters", "rope_scaling"};

// The names of YaRN's keys in one format.
struct YarnKeys {
  const char *factor, *original_context, *beta_fast, *beta_slow, *truncate, *attention_factor, *extrapolation;
};

template <typename Source>
void read_yarn(const Settings<Source>& settings, const YarnKeys& keys, int context, Rope& rope) {
  if (!settings.has(keys.factor)) settings.fail(keys.factor, "is missing, and YaRN needs it");
  rope.factor = settings.positive(keys.factor, 1);
  if (rope.factor < 1) settings.fail(keys.factor, "is less than 1");
  rope.original_context = settings.size(keys.original_context, kMaxContext, context);
  rope.beta_fast = settings.positive(keys.beta_fast, rope.beta_fast);
  rope.beta_slow = settings.positive(keys.beta_slow, rope.beta_slow);
  rope.truncate = settings.flag(keys.truncate).value_or(true);
  if (settings.has(keys.attention_factor)) rope.attention_factor = settings.positive(keys.attention_factor, 1);
  settings.expect_number(keys.extrapolation, 1);
}

}  // namespace

std::vector<float> Rope::frequencies(int size) const {
  // This rounds where transformers does, since at long positions the last bit shows in the angle.
  std::vector<float> result;
  for (int i = 0; i < size; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(size);
    result.push_back(1.0F / static_cast<float>(std::pow(base, exponent)));
  }
  if (factor <= 1) return result;
  // YaRN slows the pairs that turned seldom within the original context, leaves the fast ones, and blends between.
  const auto pair_with = [&](double turns) {
    return size * std::log(original_context / (turns * 2 * std::numbers::pi)) / (2 * std::log(base));
  };
  const double low = std::max(0.0, truncate ? std::floor(pair_with(beta_fast)) : pair_with(beta_fast));
  const double high = std::min(size - 1.0, truncate ? std::ceil(pair_with(beta_slow)) : pair_with(beta_slow));
  for (int pair = 0; pair < size / 2; ++pair) {
    const double slowed = std::clamp((pair - low) / std::max(high - low, 1e-3), 0.0, 1.0);
    result[pair] *= static_cast<float>(1 - slowed + slowed / factor);
  }
  return result;
}

float Rope::scale() const { return static_cast<float>(attention_factor.value_or(1 + 0.1 * std::log(factor))); }

Rope read_rope(const Settings<Gguf>& settings, int context) {
  Rope rope{.base = settings.positive("rope.freq_base", 10'000), .original_context = context};
  settings.expect_string("rope.scaling.type", {"none", "yarn"}, "rope scaling");
  settings.expect_number("rope.scale_linear", 1);
  settings.expect_number("rope.scaling.attn_factor", 1);
  // Text has the same position on all three axes of M-RoPE, so their sections change nothing.
  settings.ignore({"rope.scaling.finetuned", "rope.scaling.original_context_length", "rope.dimension_sections",
                   "rope.section_order", "rope.mrope_section", "rope.mrope_interleaved", "mrope_sections"});
  if (settings.string("rope.scaling.type") == "yarn") {
    read_yarn(settings,
              {"rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast",
               "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate", "rope.scaling.yarn_attn_factor",
               "rope.scaling.yarn_ext_factor"},
              context, rope);
  } else if (settings.has("rope.scaling.factor") && !settings.has("rope.scaling.type")) {
    settings.expect_number("rope.scaling.factor", 1);  // llama.cpp would scale linearly
  }
  return rope;
}

Rope read_rope(const Settings<JsonObject>& settings, int context) {
  Rope rope{.base = settings.positive("rope_theta", 10'000), .original_context = context};
  for (const char* key : kRopeObjects) {
    const auto object = settings.source().object(settings.key(key));
    if (!object) continue;
    const Settings inner(*object);
    inner.expect_string("rope_type", {"default", "yarn"}, "rope scaling");
    inner.expect_string("type", {"default", "mrope", "yarn"}, "rope scaling");
    inner.ignore({"mrope_section", "mrope_interleaved", "partial_rotary_factor", "original_max_position_embeddings"});
    rope.base = inner.positive("rope_theta", rope.base);
    if (inner.string("rope_type") == "yarn" || inner.string("type") == "yarn") {
      read_yarn(inner,
                {"factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "attention_factor",
                 "extrapolation_factor"},
                context, rope);
    } else if (inner.positive("factor", 1) != 1) {
      inner.fail("factor", "is given, but rope_type is not \"yarn\"");
    }
    inner.refuse_unknown_keys([&](std::string_view name) { return object->is_set(name); });
  }
  return rope;
}

double read_rotary_share(const Settings<JsonObject>& settings, double usual) {
  double share = settings.positive("partial_rotary_factor", usual);
  for (const char* key : kRopeObjects) {
    const auto object = settings.source().object(key);
    if (object) share = Settings(*object).positive("partial_rotary_factor", share);
  }
  if (share > 1) settings.fail("partial_rotary_factor", "is more than 1");
  return share;
}

}  // namespace outrider
