#include "formats/hub/resolve.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "formats/companions.h"
#include "formats/hub/cache.h"
#include "formats/hub/file_choice.h"
#include "formats/hub/hub_name.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

fs::path model_in_folder(const fs::path& folder, const std::string& selector, Role role) {
  return choose_files(folder, selector, role, folder.native()).path_in(folder);
}

LocalModel named_by_path(const fs::path& path) {
  fs::path whole = (fs::absolute(path) / "").lexically_normal().parent_path();
  if (whole.extension() == ".gguf") return {.name = whole.stem(), .path = path};
  // Every folder's weights have the same name, and a snapshot in a cache has its commit's.
  if (whole.extension() == ".safetensors") whole = whole.parent_path();
  const auto repo = RepoCache::repo_of(whole.parent_path().parent_path());
  return {.name = repo.value_or(whole.filename()), .path = path};
}

std::optional<fs::path> find_here(const std::string& model, Role role) {
  if (fs::is_directory(model)) return model_in_folder(model, "", role);
  if (fs::exists(model)) return model;
  const std::size_t colon = model.rfind(':');
  const std::string folder = model.substr(0, colon);
  if (!fs::is_directory(folder)) return std::nullopt;
  return model_in_folder(folder, model.substr(colon + 1), role);
}

LocalModel resolve(const std::string& model, const Reporter& reporter, const FetchOptions& options) {
  if (model.empty()) throw std::runtime_error("the model's name is empty");
  if (const std::optional<fs::path> path = find_here(model, options.role)) {
    verify_if_cached(*path, reporter, options);
    return named_by_path(*path);
  }

  const std::optional<HubName> name = parse_hub_name(model, settings_from_environment(Site::HuggingFace).endpoint);
  // A mistyped models/name.gguf has the form of an id.
  if (!name || (name->repo == model && model.ends_with(".gguf"))) {
    throw std::runtime_error(
        fmt::format("{}: no such file or folder, and not a Hugging Face id such as owner/name", model));
  }
  return {.name = name->selector.empty() ? name->repo : name->repo + ":" + name->selector,
          .path = hub_model(*name, reporter, options)};
}

// Adds the whole models of one snapshot, unless their files are among those `seen`.
void add_cached(const fs::path& snapshot, HubName name, std::set<std::vector<fs::path>>& seen,
                std::vector<CachedModel>& found) {
  if (!fs::is_directory(snapshot)) return;
  const std::vector<std::string> files = files_in(snapshot);
  std::vector<std::string> selectors = gguf_models(files);
  if (holds_safetensors(files)) selectors.insert(selectors.begin(), "");
  for (const std::string& selector : selectors) {
    name.selector = selector;
    CachedModel model{.name = name.text()};
    std::vector<fs::path> blobs;
    try {
      ModelFiles chosen = choose_files(snapshot, selector, Role::Either, name.repo);
      model.path = chosen.path_in(snapshot);
      const std::vector<std::string> companions = mtp_companions(files, chosen.entry);
      if (!companions.empty() && companion_mark(companions.front()).is_certain)
        chosen.weights.push_back(companions.front());
      const std::vector<std::string> towers = tower_companions(files, chosen.entry);
      if (!towers.empty() && !chosen.entry.empty() && !companion_mark(chosen.entry).is_certain) {
        chosen.weights.push_back(towers.front());
      }
      chosen.weights.insert(chosen.weights.end(), chosen.settings.begin(), chosen.settings.end());
      std::ranges::sort(chosen.weights);
      model.files = chosen.weights;
      for (const std::string& file : chosen.weights) {
        model.bytes += fs::file_size(blobs.emplace_back(fs::canonical(snapshot / file)));
      }
    } catch (const std::runtime_error&) {
      continue;  // a shard is missing
    }
    if (seen.insert(blobs).second) found.push_back(std::move(model));
  }
}

}  // namespace

LocalModel resolve_model(const std::string& model, const Reporter& reporter, const FetchOptions& options) {
  try {
    return resolve(model, reporter, options);
  } catch (const fs::filesystem_error& error) {
    throw std::runtime_error(
        fmt::format("{}: {}", error.path1().empty() ? model : error.path1().native(), error.code().message()));
  }
}

std::vector<CachedModel> cached_models() {
  std::vector<CachedModel> found;
  for (const Site site : kSites) {
    const fs::path folder = settings_from_environment(site).cache;
    for (const std::string& repo : RepoCache::repos(folder)) {
      const RepoCache cache(folder, repo);
      std::set<std::vector<fs::path>> seen;
      for (const std::string& revision : cache.revisions()) {
        add_cached(cache.snapshot(cache.commit_of(revision)), {.site = site, .repo = repo, .revision = revision}, seen,
                   found);
      }
      if (const std::uintmax_t bytes = cache.unfinished_bytes(); bytes > 0) {
        found.push_back({.name = std::string(name_prefix(site)) + repo, .bytes = bytes});
      }
    }
  }
  return found;
}

}  // namespace outrider::hub
