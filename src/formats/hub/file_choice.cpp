#include "formats/hub/file_choice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>
#include <stdexcept>

#include "formats/shard_index.h"

namespace outrider::hub {
namespace {

constexpr std::string_view kGguf = ".gguf";
constexpr std::string_view kShardPattern = "-#####-of-#####";
constexpr std::size_t kShardDigits = 5;

bool contains(std::span<const std::string> files, std::string_view name) {
  return std::ranges::find(files, name) != files.end();
}

std::string lower(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

struct GgufName {
  std::string_view model;
  int shards = 0;  // 0 if the name has no shard number
};

GgufName split_name(std::string_view file) {
  if (file.ends_with(kGguf)) file.remove_suffix(kGguf.size());
  if (file.size() <= kShardPattern.size()) return {.model = file};
  const std::size_t cut = file.size() - kShardPattern.size();
  const auto fits = [](char c, char pattern) { return pattern == '#' ? c >= '0' && c <= '9' : c == pattern; };
  if (!std::ranges::equal(file.substr(cut), kShardPattern, fits)) return {.model = file};
  return {.model = file.substr(0, cut), .shards = std::stoi(std::string(file.substr(file.size() - kShardDigits)))};
}

// A tag must end the name and follow a separator, so that F16 is not BF16 and Q6_K is not Q6_K_L.
bool is_selected(const std::string& model, const std::string& selector) {
  if (model.starts_with(selector + "/")) return true;
  return model.size() > selector.size() && model.ends_with(selector) &&
         std::isalnum(static_cast<unsigned char>(model[model.size() - selector.size() - 1])) == 0;
}

std::string choose_model(const std::vector<std::string>& models, std::string_view selector, std::string_view place) {
  if (models.empty()) {
    throw std::runtime_error(
        selector.empty()
            ? fmt::format("{} has no GGUF file, and no config.json with model.safetensors or its index", place)
            : fmt::format("{} has no GGUF file, so :{} selects nothing", place, selector));
  }
  if (selector.empty() && models.size() == 1) return models.front();

  const std::string wanted = lower(selector.empty() ? "Q4_K_M" : split_name(selector).model);
  std::vector<std::string> selected;
  for (const std::string& model : models) {
    if (lower(model) == wanted) return model;
    if (is_selected(lower(model), wanted)) selected.push_back(model);
  }
  if (selected.size() == 1) return selected.front();
  if (selected.empty() && !selector.empty()) {
    throw std::runtime_error(fmt::format("{} has no {} file; it has {}", place, selector, fmt::join(models, ", ")));
  }
  throw std::runtime_error(fmt::format("{} has several models; add a colon and the end of one's name: {}", place,
                                       fmt::join(selected.empty() ? models : selected, ", ")));
}

}  // namespace

bool holds_safetensors(std::span<const std::string> files) {
  return contains(files, "config.json") && (contains(files, kSingleShard) || contains(files, kShardIndex));
}

std::vector<std::string> choose_safetensors(std::span<const std::string> files) {
  std::vector<std::string> chosen;
  std::ranges::copy_if(std::array{"config.json", "generation_config.json", "tokenizer_config.json",
                                  "chat_template.jinja", "tokenizer.json"},
                       std::back_inserter(chosen), [&](const char* name) { return contains(files, name); });
  chosen.emplace_back(contains(files, kSingleShard) ? kSingleShard : kShardIndex);
  return chosen;
}

std::vector<std::string> gguf_models(std::span<const std::string> files) {
  std::vector<std::string> models;
  for (const std::string& file : files) {
    const std::string name = lower(file.substr(file.rfind('/') + 1));
    const bool is_aside = name.find("mmproj") != std::string::npos || name.starts_with("imatrix") || name[0] == '.';
    if (file.ends_with(kGguf) && !is_aside) models.emplace_back(split_name(file).model);
  }
  std::ranges::sort(models);
  models.erase(std::ranges::unique(models).begin(), models.end());
  return models;
}

std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view selector,
                                     std::string_view place) {
  const std::string model = choose_model(gguf_models(files), selector, place);
  if (std::string whole = model + std::string(kGguf); contains(files, whole)) return {std::move(whole)};

  const auto is_shard = [&](const std::string& file) {
    return file.ends_with(kGguf) && split_name(file).model == model;
  };
  const int count = std::max(split_name(*std::ranges::find_if(files, is_shard)).shards, 1);
  std::vector<std::string> shards;
  for (int shard = 1; shard <= count; ++shard) {
    shards.push_back(fmt::format("{}-{:05}-of-{:05}{}", model, shard, count, kGguf));
    if (!contains(files, shards.back())) {
      throw std::runtime_error(fmt::format("{} lacks the shard {}", place, shards.back()));
    }
  }
  return shards;
}

}  // namespace outrider::hub
