#include "formats/hub/remove.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "formats/hub/cache.h"
#include "formats/hub/file_choice.h"
#include "formats/hub/hub_name.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

HubName name_of(const std::string& model) {
  const std::optional<HubName> name = parse_hub_name(model, settings_from_environment(Site::HuggingFace).endpoint);
  if (!name)
    throw std::runtime_error(fmt::format("{} is not the name of a downloaded model; see outrider list", model));
  return *name;
}

RepoCache cache_of(const HubName& name) { return {settings_from_environment(name.site).cache, name.repo}; }

fs::path snapshot_of(const CachedModel& model) {
  const HubName name = name_of(model.name);
  const RepoCache cache = cache_of(name);
  return cache.snapshot(cache.commit_of(name.revision));
}

std::vector<CachedModel> models_of_repo(const HubName& name) {
  std::vector<CachedModel> models = cached_models();
  std::erase_if(models, [&](const CachedModel& model) {
    const std::optional<HubName> other = parse_hub_name(model.name, "");
    return !other || other->site != name.site || other->repo != name.repo;
  });
  return models;
}

bool is_meant(const CachedModel& model, const HubName& name) {
  if (model.path.empty() || name_of(model.name).revision != name.revision) return false;
  if (name.selector.empty()) return true;
  try {
    const fs::path snapshot = snapshot_of(model);
    return choose_files(snapshot, name.selector, Role::Either, name.repo).path_in(snapshot) == model.path;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// A model that has not changed is in the snapshots of several commits, and is listed once.
bool holds(const fs::path& snapshot, const CachedModel& model) {
  const fs::path own = snapshot_of(model);
  return !model.files.empty() && std::ranges::all_of(model.files, [&](const std::string& file) {
    std::error_code absent;
    return fs::equivalent(snapshot / file, own / file, absent);
  });
}

std::vector<fs::path> entries_of(const CachedModel& model, const HubName& name) {
  std::vector<CachedModel> others = models_of_repo(name);
  std::erase_if(others, [&](const CachedModel& other) { return other.name == model.name; });
  const RepoCache cache = cache_of(name);
  std::vector<fs::path> entries;
  for (const std::string& commit : cache.commits()) {
    const fs::path snapshot = cache.snapshot(commit);
    if (!holds(snapshot, model)) continue;
    for (const std::string& file : model.files) {
      const auto needs = [&](const CachedModel& other) {
        return std::ranges::count(other.files, file) > 0 && holds(snapshot, other);
      };
      if (std::ranges::none_of(others, needs)) entries.push_back(snapshot / file);
    }
  }
  return entries;
}

std::uintmax_t remove_file(const fs::path& file) {
  const bool frees = !fs::is_symlink(file) && fs::hard_link_count(file) == 1;
  const std::uintmax_t bytes = frees ? fs::file_size(file) : 0;
  fs::remove(file);
  return bytes;
}

std::vector<fs::path> all_below(const fs::path& folder) {
  std::error_code absent;
  return {fs::recursive_directory_iterator(folder, absent), fs::recursive_directory_iterator()};
}

std::uintmax_t remove_entries(const std::vector<fs::path>& entries, const RepoCache& cache) {
  std::uintmax_t bytes = 0;
  std::set<fs::path> digests;
  for (const fs::path& entry : entries) {
    if (fs::is_symlink(entry)) digests.insert(fs::read_symlink(entry).filename());
    bytes += remove_file(entry);
  }
  for (const fs::path& entry : all_below(cache.folder() / "snapshots")) {
    if (fs::is_symlink(entry)) digests.erase(fs::read_symlink(entry).filename());
  }
  for (const fs::path& digest : digests) {
    if (fs::exists(cache.blob(digest))) bytes += remove_file(cache.blob(digest));
  }
  return bytes;
}

std::uintmax_t remove_unfinished(const RepoCache& cache, const std::string& repo) {
  std::uintmax_t bytes = 0;
  for (const fs::path& file : all_below(cache.blobs())) {
    if (file.extension() != ".incomplete") continue;
    const std::string name = file.filename();
    const int lock = open(cache.lock(name.substr(0, name.find('.'))).c_str(), O_RDWR | O_CLOEXEC);
    const bool in_use = lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0;
    if (lock >= 0) close(lock);
    if (in_use) throw std::runtime_error(fmt::format("another process is downloading {}; stop it first", repo));
    bytes += remove_file(file);
  }
  return bytes;
}

// Hugging Face's tools call a cache corrupt if a ref has no snapshot.
void remove_empty_parts(const RepoCache& cache) {
  std::vector<fs::path> inner_first = all_below(cache.folder() / "snapshots");
  std::ranges::reverse(inner_first);
  for (const fs::path& entry : inner_first) {
    if (fs::is_directory(fs::symlink_status(entry)) && fs::is_empty(entry)) fs::remove(entry);
  }
  for (const std::string& revision : cache.revisions()) {
    if (!fs::exists(cache.snapshot(cache.commit_of(revision)))) fs::remove(cache.folder() / "refs" / revision);
  }
  if (cache.commits().empty() && all_below(cache.blobs()).empty()) fs::remove_all(cache.folder());
}

}  // namespace

CachedModel find_downloaded(const std::string& model) {
  const HubName name = name_of(model);
  const std::vector<CachedModel> models = models_of_repo(name);
  if (models.empty()) throw std::runtime_error(fmt::format("{} is not downloaded; see outrider list", model));
  if (const auto listed = std::ranges::find(models, model, &CachedModel::name); listed != models.end()) return *listed;
  const auto means = [&](const CachedModel& cached) { return is_meant(cached, name); };
  if (std::ranges::count_if(models, means) == 1) return *std::ranges::find_if(models, means);
  std::vector<std::string> names(models.size());
  std::ranges::transform(models, names.begin(), &CachedModel::name);
  throw std::runtime_error(
      fmt::format("{} names no one downloaded model; there are {}", model, fmt::join(names, ", ")));
}

Removal remove_model(const std::string& model) {
  if (fs::exists(model)) {
    throw std::runtime_error(fmt::format("{} is a path, and only downloads are removed; see outrider list", model));
  }
  const CachedModel found = find_downloaded(model);
  const HubName name = name_of(found.name);
  const RepoCache cache = cache_of(name);
  try {
    const std::uintmax_t bytes =
        found.path.empty() ? remove_unfinished(cache, name.repo) : remove_entries(entries_of(found, name), cache);
    remove_empty_parts(cache);
    return {.name = found.name, .bytes = bytes};
  } catch (const fs::filesystem_error& error) {
    throw std::runtime_error(fmt::format("cannot remove {}: {}", error.path1().native(), error.code().message()));
  }
}

}  // namespace outrider::hub
