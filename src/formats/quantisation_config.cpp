#include "formats/quantisation_config.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <initializer_list>
#include <string>

#include "formats/json_object.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

[[noreturn]] void refuse(const JsonObject& settings, std::string_view key, std::string_view reason) {
  throw FileError(settings.path(), fmt::format("quantization_config.{}: {}", key, reason));
}

// The value of the first key that is present, in lower case, or else the first of `known`.
std::string choice(const JsonObject& settings, std::initializer_list<std::string_view> keys,
                   std::initializer_list<std::string_view> known) {
  const auto* key = std::ranges::find_if(keys, [&](std::string_view own) { return settings.has(own); });
  if (key == keys.end()) return std::string(*known.begin());
  std::string value(settings.string(*key).value_or(""));
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (std::ranges::count(known, value) == 0) {
    refuse(settings, *key,
           fmt::format("quantised safetensors ({}) are not supported ({} are)", value, fmt::join(known, ", ")));
  }
  return value;
}

void refuse_additions(const JsonObject& settings) {
  const auto is_set = [&](const char* key) {
    const auto object = settings.has_object(key) ? settings.object(key) : std::nullopt;
    return object ? !object->keys().empty() : settings.has(key);
  };
  for (const char* key : {"transform_config", "rotation", "rotation_config", "spinquant_config", "hadamard_config"}) {
    if (is_set(key)) refuse(settings, key, "rotated weights are not supported");
  }
  if (is_set("adapter")) refuse(settings, "adapter", "weights that need an adapter are not supported");
}

// Such a matrix would need its input reordered before every product.
constexpr std::string_view kScatteredGroups =
    "groups whose columns are scattered (g_idx) are not supported; take a version without activation order";

void check_integers(const JsonObject& settings) {
  const std::int64_t bits = settings.integer("bits").value_or(4);
  if (bits < 2 || (bits > 4 && bits != 8)) {
    refuse(settings, "bits", fmt::format("integers of {} bits are not supported (2, 3, 4 and 8 are)", bits));
  }
  const std::int64_t group = settings.integer("group_size").value_or(-1);
  if (group == -1) return;
  if (group < 32 || !std::has_single_bit(static_cast<std::uint64_t>(group))) {
    refuse(settings, "group_size", fmt::format("groups of {} are not supported (powers of two from 32 are)", group));
  }
  if (settings.flag("desc_act").value_or(false) && !settings.flag("static_groups").value_or(false)) {
    refuse(settings, "desc_act", kScatteredGroups);
  }
}

void check_config_groups(const JsonObject& settings) {
  const auto groups = settings.object("config_groups");
  if (!groups) return;
  for (const std::string_view name : groups->keys()) {
    if (!groups->has_object(name)) continue;  // a preset's name, with a list of layers
    const auto weights = groups->objects(name).front().object("weights");
    if (!weights || weights->string("type").value_or("int") != "int") continue;
    const std::string_view order = weights->string("actorder").value_or("");
    if (order == "group" || order == "dynamic") refuse(settings, "actorder", kScatteredGroups);
  }
}

}  // namespace

ZeroPoints read_quantisation(const JsonObject& config) {
  const auto settings = config.object("quantization_config");
  if (!settings) return ZeroPoints::Unstated;
  const std::string method = choice(*settings, {"quant_method"},
                                    {"modelopt", "compressed-tensors", "fp8", "mxfp8", "gptq", "awq", "auto-round"});
  refuse_additions(*settings);
  if (method == "compressed-tensors") check_config_groups(*settings);
  if (method != "gptq" && method != "awq" && method != "auto-round") return ZeroPoints::Unstated;
  check_integers(*settings);
  if (method == "awq") {
    choice(*settings, {"version", "checkpoint_format", "format"}, {"gemm"});
    return ZeroPoints::Unstated;
  }
  if (method == "gptq") {
    const bool is_first = choice(*settings, {"checkpoint_format", "format"}, {"gptq", "gptq_v2"}) == "gptq";
    return is_first ? ZeroPoints::LessOne : ZeroPoints::Plain;
  }
  choice(*settings, {"data_type"}, {"int", "int_sym", "int_asym"});
  const std::string packing = choice(*settings, {"packing_format"},
                                     {"auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptqmodel", "auto_round",
                                      "auto_round:auto_awq", "auto_round:awq"});
  if (packing.ends_with("awq")) return ZeroPoints::Unstated;
  return packing.ends_with("gptq") ? ZeroPoints::LessOne : ZeroPoints::Plain;
}

}  // namespace outrider
