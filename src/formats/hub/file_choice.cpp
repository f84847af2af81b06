#include "formats/hub/file_choice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>
#include <set>
#include <stdexcept>

#include "formats/companions.h"
#include "formats/mapped_file.h"
#include "formats/shard_index.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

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

std::vector<std::string> gguf_names(std::span<const std::string> files) {
  std::set<std::string> names;
  for (const std::string& file : files) {
    if (file.ends_with(kGguf) && file[file.rfind('/') + 1] != '.') names.emplace(split_name(file).model);
  }
  return {names.begin(), names.end()};
}

constexpr int kNeverChosen = 4;

// Only the files of the lowest rank are chosen by a tag. A mark inside a name makes a companion only beside a model
// that has none.
int rank_of(const std::string& name, Role role) {
  const CompanionMark mark = companion_mark(name);
  if (mark.kind == Companion::BlockDraft) {
    if (role == Role::Draft) return 0;
    return role == Role::Target && mark.is_certain ? kNeverChosen : 3;
  }
  if (mark.is_certain) return kNeverChosen;
  return mark.kind == Companion::None ? 1 : 2;
}

std::string choose_model(std::span<const std::string> files, std::string_view selector, Role role,
                         std::string_view place) {
  const std::vector<std::string> names = gguf_names(files);
  const std::string wanted = lower(selector.empty() ? "Q4_K_M" : split_name(selector).model);
  const Companion asked = companion_mark(wanted).kind;
  int best = kNeverChosen - 1;
  for (const std::string& name : names) best = std::min(best, rank_of(name, role));
  std::vector<std::string> choices;
  std::vector<std::string> selected;
  for (const std::string& name : names) {
    if (!selector.empty() && lower(name) == wanted) return name;
    const int rank = rank_of(name, role);
    const bool is_asked_for = asked != Companion::None && asked == companion_mark(name).kind;
    if (rank == kNeverChosen || (rank > best && !is_asked_for)) continue;
    choices.push_back(name);
    if (lower(name) == wanted || is_selected(lower(name), wanted)) selected.push_back(name);
  }
  if (choices.empty() && !names.empty()) {
    throw std::runtime_error(
        fmt::format("{} has no GGUF file that is a model, only companions of one: {}", place, fmt::join(names, ", ")));
  }
  if (choices.empty()) {
    throw std::runtime_error(
        selector.empty()
            ? fmt::format("{} has no GGUF file, and no config.json with model.safetensors or its index", place)
            : fmt::format("{} has no GGUF file, so :{} selects nothing", place, selector));
  }
  if (selector.empty() && choices.size() == 1) return choices.front();
  if (selected.size() == 1) return selected.front();
  if (selected.empty() && !selector.empty()) {
    throw std::runtime_error(
        fmt::format("{} has no {} file; it has {}", place, selector, fmt::join(gguf_models(files), ", ")));
  }
  throw std::runtime_error(fmt::format("{} has several models; add a colon and the end of one's name: {}", place,
                                       fmt::join(selected.empty() ? choices : selected, ", ")));
}

ModelFiles choose_safetensors(std::span<const std::string> files, std::string_view place,
                              const std::function<fs::path(const std::string&)>& locate) {
  const std::string index(kShardIndex);
  const std::string single(kSingleShard);
  std::set<std::string> weights;
  try {
    if (contains(files, index)) weights = shard_names(locate(index));
  } catch (const FileError&) {
    if (!contains(files, single)) throw;
  }
  ModelFiles model;
  // An index that does not name model.safetensors is left over from before the shards were merged.
  if (contains(files, single) && !weights.contains(single)) {
    weights = {single};
  } else {
    model.settings.push_back(index);
  }
  for (const std::string& file : files) {
    if (is_mtp_shard(file)) weights.insert(file);
    if (is_side_file(file) && file != "config.json") model.settings.push_back(file);
  }
  model.settings.emplace_back("config.json");
  for (const std::string& name : weights) {
    const std::string file = fs::path(name).lexically_normal();
    if (contains(files, file)) {
      model.weights.push_back(file);
    } else if (!is_mtp_shard(file)) {
      throw std::runtime_error(fmt::format("{} lacks the shard {}", place, file));
    }
  }
  return model;
}

}  // namespace

ModelFiles choose_files(std::span<const std::string> files, std::string_view selector, Role role,
                        std::string_view place, const std::function<fs::path(const std::string&)>& locate) {
  if (selector.empty() && holds_safetensors(files)) return choose_safetensors(files, place, locate);
  const std::vector<std::string> shards = choose_gguf(files, selector, place, role);
  return {.entry = shards.front(), .weights = shards};
}

ModelFiles choose_files(const fs::path& folder, std::string_view selector, Role role, std::string_view place) {
  return choose_files(files_in(folder), selector, role, place, [&](const std::string& file) { return folder / file; });
}

// Repositories keep a split model in a folder of its own, so this looks one level down.
std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> files;
  // A folder of shards may be a link to another disk.
  const auto options = fs::directory_options::skip_permission_denied | fs::directory_options::follow_directory_symlink;
  for (fs::recursive_directory_iterator entry(folder, options), end; entry != end; ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    std::error_code unreadable;
    if (entry->is_regular_file(unreadable)) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

bool holds_safetensors(std::span<const std::string> files) {
  return contains(files, "config.json") && (contains(files, kSingleShard) || contains(files, kShardIndex));
}

std::vector<std::string> gguf_models(std::span<const std::string> files) {
  std::vector<std::string> models = gguf_names(files);
  std::erase_if(models, [](const std::string& name) { return rank_of(name, Role::Either) == kNeverChosen; });
  return models;
}

std::vector<std::string> choose_gguf(std::span<const std::string> files, std::string_view selector,
                                     std::string_view place, Role role) {
  const std::string model = choose_model(files, selector, role, place);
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
