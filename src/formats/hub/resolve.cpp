#include "formats/hub/resolve.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <vector>

#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/download.h"
#include "formats/hub/file_choice.h"
#include "formats/hub/hub_name.h"
#include "formats/shard_index.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kPatienceIfCached{5};

// Repositories keep a split model in a folder of its own, so this looks one level down.
std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> files;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied), end; entry != end;
       ++entry) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    std::error_code unreadable;
    if (entry->is_regular_file(unreadable)) files.push_back(entry->path().lexically_relative(folder));
  }
  return files;
}

// Calls `need` for each file of the selected model, which must then be in the folder. Gives the path to load.
fs::path gather(const fs::path& folder, const std::vector<std::string>& files, const std::string& selector,
                std::string_view place, const std::function<void(const std::string&)>& need) {
  if (selector.empty() && holds_safetensors(files)) {
    const std::vector<std::string> chosen = choose_safetensors(files);
    std::ranges::for_each(chosen, need);
    if (chosen.back() == kShardIndex) std::ranges::for_each(shard_names(folder / kShardIndex), need);
    return folder;
  }
  const std::vector<std::string> shards = choose_gguf(files, selector, place);
  std::ranges::for_each(shards, need);
  return folder / shards.front();
}

fs::path model_in_folder(const fs::path& folder, const std::string& selector, std::string_view place) {
  return gather(folder, files_in(folder), selector, place, [&](const std::string& file) {
    if (!fs::exists(folder / file)) throw std::runtime_error(fmt::format("{} lacks the shard {}", place, file));
  });
}

fs::path model_in_cache(const RepoCache& cache, const HubName& name) {
  const fs::path snapshot = cache.snapshot(cache.commit_of(name.revision));
  if (!fs::is_directory(snapshot)) throw std::runtime_error(fmt::format("{} is not in the cache", name.repo));
  return model_in_folder(snapshot, name.selector, "the cached copy of " + name.repo);
}

fs::path download_model(const Client& client, const RepoCache& cache, const HubName& name, const Reporter& reporter) {
  const fs::path snapshot = cache.snapshot(client.commit());
  fs::path model = gather(snapshot, client.paths(), name.selector, name.repo, [&](const std::string& path) {
    const RemoteFile& file = client.file(path);
    if (std::error_code absent; fs::file_size(snapshot / path, absent) == file.size) return;
    download_blob(client, file, cache, reporter);
    cache.link(client.commit(), path, file.digest);
  });
  // Last, so that the previous commit stays in use offline until this one is whole.
  cache.record(name.revision, client.commit());
  return model;
}

fs::path hub_model(const HubName& name, const Reporter& reporter) {
  const Settings settings = settings_from_environment(name.site);
  const RepoCache cache(settings.cache, name.repo);
  std::optional<Client> client;
  try {
    if (settings.offline) throw std::runtime_error("HF_HUB_OFFLINE is set");
    // A slow hub must not hold up a model that is already here.
    const bool is_cached = fs::exists(cache.snapshot(cache.commit_of(name.revision)));
    client.emplace(settings, name, is_cached ? kPatienceIfCached : settings.stall_timeout);
  } catch (const std::runtime_error& no_hub) {
    try {
      fs::path model = model_in_cache(cache, name);
      if (!settings.offline) reporter.note(fmt::format("using the cached copy: {}", no_hub.what()));
      return model;
    } catch (const std::runtime_error& no_copy) {
      // The same name may be someone else's there, so it is only suggested.
      const bool suggests = name.site == Site::HuggingFace && dynamic_cast<const TransientError*>(&no_hub) != nullptr;
      throw std::runtime_error(fmt::format("{}, and {}{}", no_copy.what(), no_hub.what(),
                                           suggests ? "; to try ModelScope, put modelscope.cn/ before the name" : ""));
    }
  }
  return download_model(*client, cache, name, reporter);
}

LocalModel named_by_path(const fs::path& path) {
  fs::path whole = (fs::absolute(path) / "").lexically_normal().parent_path();
  if (whole.extension() == ".gguf") return {.name = whole.stem(), .path = path};
  // Every folder's weights have the same name, and a snapshot in a cache has its commit's.
  if (whole.extension() == ".safetensors") whole = whole.parent_path();
  const auto repo = RepoCache::repo_of(whole.parent_path().parent_path());
  return {.name = repo.value_or(whole.filename()), .path = path};
}

LocalModel resolve(const std::string& model, const Reporter& reporter) {
  if (model.empty()) throw std::runtime_error("the model's name is empty");
  if (fs::is_directory(model)) return named_by_path(model_in_folder(model, "", model));
  if (fs::exists(model)) return named_by_path(model);
  const std::size_t colon = model.rfind(':');
  if (const std::string folder = model.substr(0, colon); fs::is_directory(folder)) {
    return named_by_path(model_in_folder(folder, model.substr(colon + 1), folder));
  }

  const std::optional<HubName> name = parse_hub_name(model, settings_from_environment(Site::HuggingFace).endpoint);
  // A mistyped models/name.gguf has the form of an id.
  if (!name || (name->repo == model && model.ends_with(".gguf"))) {
    throw std::runtime_error(
        fmt::format("{}: no such file or folder, and not a Hugging Face id such as owner/name", model));
  }
  return {.name = name->selector.empty() ? name->repo : name->repo + ":" + name->selector,
          .path = hub_model(*name, reporter)};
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
      model.path = gather(snapshot, files, selector, name.repo, [&](const std::string& file) {
        model.bytes += fs::file_size(blobs.emplace_back(fs::canonical(snapshot / file)));
      });
    } catch (const std::runtime_error&) {
      continue;  // a shard is missing
    }
    if (seen.insert(blobs).second) found.push_back(std::move(model));
  }
}

}  // namespace

LocalModel resolve_model(const std::string& model, const Reporter& reporter) {
  try {
    return resolve(model, reporter);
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
