#include "formats/hub/hub_model.h"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <utility>
#include <vector>

#include "formats/companions.h"
#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/update.h"
#include "formats/hub/verifier.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

std::string describe(const std::runtime_error& error) {
  const auto* of_file = dynamic_cast<const fs::filesystem_error*>(&error);
  if (of_file == nullptr) return error.what();
  return fmt::format("{}: {}", of_file->path1().native(), of_file->code().message());
}

// Damage empties a file or leaves zeros in it, and an editor does neither.
bool looks_edited(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  return std::getline(stream, text, '\0') && stream.eof();
}

// Throws if a file is damaged. Gives a note for each that differs from the hub's, but can be used.
std::vector<std::string> verify(const RepoCache& cache, const std::string& commit, const ModelFiles& model,
                                Verifier& verifier) {
  const fs::path snapshot = cache.snapshot(commit);
  const auto differs = [&](const std::string& file) {
    const std::string digest = cache.digest_of(commit, file);
    return !digest.empty() && !verifier.matches(snapshot / file, digest);
  };
  const auto damage = [&](const std::string& file) {
    return fmt::format("{} is damaged (its checksum is not the hub's)", (snapshot / file).native());
  };
  std::vector<std::string> notes;
  for (const std::string& file : model.settings) {
    if (!differs(file)) continue;
    if (!looks_edited(snapshot / file)) throw std::runtime_error(damage(file));
    notes.push_back(fmt::format("{} has been changed since it was downloaded", (snapshot / file).native()));
  }
  for (const std::string& file : model.weights) {
    if (differs(file)) throw std::runtime_error(damage(file));
  }
  const std::vector<std::string> companions = mtp_companions(files_in(snapshot), model.entry);
  if (!model.entry.empty() && !companions.empty() && differs(companions.front())) {
    notes.push_back(damage(companions.front()) + ", so its drafts may be useless");
  }
  const std::vector<std::string> towers = tower_companions(files_in(snapshot), model.entry);
  if (!model.entry.empty() && !towers.empty() && differs(towers.front())) {
    notes.push_back(damage(towers.front()) + ", so images may be misread");
  }
  return notes;
}

struct CachedCopy {
  std::string commit;
  ModelFiles files;
  std::vector<std::string> notes;
};

// The latest copy that is whole. A ref moves when any tool fetches any file, so its own snapshot may lack the model.
CachedCopy find_copy(const RepoCache& cache, const HubName& name, Role role, Verifier& verifier) {
  std::optional<std::string> first_problem;
  for (const std::string& commit : cache.history_of(name.revision)) {
    if (!fs::is_directory(cache.snapshot(commit))) continue;
    try {
      const std::string place = "the cached copy of " + name.repo;
      const ModelFiles model = choose_files(cache.snapshot(commit), name.selector, role, place);
      if (role == Role::Target && model.entry.empty() && std::ranges::count(model.settings, "tokenizer.json") == 0) {
        throw std::runtime_error(place + " lacks tokenizer.json");
      }
      return {.commit = commit, .files = model, .notes = verify(cache, commit, model, verifier)};
    } catch (const std::runtime_error& problem) {
      if (!first_problem) first_problem = describe(problem);
    }
  }
  throw std::runtime_error(first_problem.value_or(fmt::format("{} is not in the cache", name.repo)));
}

// With no tag, the cache's only model may be another than the one that the name means on the hub.
bool is_other_model(const CachedCopy& copy, const std::vector<std::string>& listed, const HubName& name, Role role) {
  if (!name.selector.empty() || std::ranges::count(listed, copy.files.entry) == 0) return false;
  try {
    return holds_safetensors(listed) || choose_gguf(listed, "", name.repo, role).front() != copy.files.entry;
  } catch (const std::runtime_error&) {
    return false;  // the name no longer settles it, so it keeps the meaning that it had
  }
}

}  // namespace

fs::path hub_model(const HubName& name, const Reporter& reporter, const FetchOptions& options) {
  const Settings settings = settings_from_environment(name.site);
  const RepoCache cache(settings.cache, name.repo);
  Verifier verifier(cache, !options.rehash, reporter);
  std::optional<CachedCopy> copy;
  std::string why_no_copy;
  try {
    copy = find_copy(cache, name, options.role, verifier);
  } catch (const std::runtime_error& problem) {
    why_no_copy = describe(problem);
  }

  std::optional<Client> client;
  try {
    if (!settings.offline_because.empty()) throw std::runtime_error(settings.offline_because + " is set");
    client.emplace(settings, name, copy.has_value(), reporter);
    if (copy && is_other_model(*copy, client->paths(), name, options.role)) copy.reset();
    Downloader downloader(*client, cache, verifier, settings.may_link, reporter);
    const bool replaces_copy = copy && copy->commit != client->commit();
    const ModelFiles files = Update(*client, downloader, name, options, reporter).run(replaces_copy);
    // Last, so that the previous commit stays in use offline until this one is whole.
    cache.record(name.revision, client->commit());
    return files.path_in(downloader.snapshot());
  } catch (const std::runtime_error& failure) {
    if (!copy && client) throw;
    if (!copy) {
      // The same name may be someone else's there, so it is only suggested.
      const bool suggests = name.site == Site::HuggingFace && dynamic_cast<const TransientError*>(&failure) != nullptr;
      throw std::runtime_error(fmt::format("{}, and {}{}", why_no_copy, failure.what(),
                                           suggests ? "; to try ModelScope, put modelscope.cn/ before the name" : ""));
    }
    if (settings.offline_because.empty()) reporter.note(fmt::format("using the cached copy: {}", describe(failure)));
  }
  if (copy->commit != cache.commit_of(name.revision)) {
    reporter.note(fmt::format("the cached copy is of commit {}, since the latest is not whole", copy->commit));
  }
  std::ranges::for_each(copy->notes, reporter.note);
  return copy->files.path_in(cache.snapshot(copy->commit));
}

void verify_if_cached(const fs::path& model, const Reporter& reporter, const FetchOptions& options) {
  const fs::path whole = (fs::absolute(model) / "").lexically_normal().parent_path();
  fs::path snapshot = whole;
  while (snapshot.has_relative_path() && snapshot.parent_path().filename() != "snapshots") {
    snapshot = snapshot.parent_path();
  }
  const fs::path folder = snapshot.parent_path().parent_path();
  const std::optional<std::string> repo = RepoCache::repo_of(folder);
  if (!repo) return;
  const std::string selector = whole.extension() == ".gguf" ? whole.lexically_relative(snapshot).native() : "";
  if (selector.empty() && whole != snapshot && whole.parent_path() != snapshot) return;
  const RepoCache cache(folder.parent_path(), *repo);
  Verifier verifier(cache, !options.rehash, reporter);
  ModelFiles files;
  try {
    files = choose_files(snapshot, selector, options.role, *repo);
  } catch (const std::runtime_error&) {
    return;  // the loader says better what is missing
  }
  try {
    std::ranges::for_each(verify(cache, snapshot.filename(), files, verifier), reporter.note);
  } catch (const std::runtime_error& damage) {
    throw std::runtime_error(
        fmt::format("{}; name the model by its id, {}, to download it again", damage.what(), *repo));
  }
}

}  // namespace outrider::hub
