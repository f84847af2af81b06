#include "formats/hub/cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <functional>
#include <system_error>
#include <utility>

#include "formats/hub/digest.h"
#include "formats/json_object.h"
#include "formats/mapped_file.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

// Where to prepare a file, so that a rename replaces it whole even while another process does the same.
fs::path draft_of(const fs::path& file) {
  fs::create_directories(file.parent_path());
  fs::path draft = file.parent_path() / fmt::format(".{}.{}", file.filename().native(), getpid());
  fs::remove(draft);
  return draft;
}

void write_word(const fs::path& file, const std::string& word) {
  const fs::path draft = draft_of(file);
  if (!(std::ofstream(draft) << word << std::flush)) {
    throw fs::filesystem_error("cannot write", file, std::error_code(errno, std::generic_category()));
  }
  fs::rename(draft, file);
}

std::string read_word(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

std::string listed_digest(const fs::path& listing, const std::string& path) {
  try {
    const std::optional<JsonObject> files = JsonObject(listing).object("files");
    const std::optional<JsonObject> file = files ? files->object(path) : std::nullopt;
    if (file) return std::string(file->string(file->has("lfs_sha256") ? "lfs_sha256" : "blob_id").value_or(""));
  } catch (const FileError&) {
    return {};
  }
  return {};
}

constexpr std::string_view kRepoPrefix = "models--";

// Sorted. A folder that is missing or cannot be read is empty.
template <typename Iterator = fs::directory_iterator>
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code unreadable;
  std::vector<fs::path> entries(Iterator(folder, fs::directory_options::skip_permission_denied, unreadable),
                                Iterator());
  std::ranges::sort(entries);
  return entries;
}

}  // namespace

RepoCache::RepoCache(const fs::path& cache, std::string repo) {
  const std::string name = std::string(kRepoPrefix) + repo.replace(repo.find('/'), 1, "--");
  folder_ = fs::absolute(cache).lexically_normal() / name;
  locks_ = folder_.parent_path() / ".locks" / name;
}

std::optional<std::string> RepoCache::repo_of(const fs::path& folder) {
  std::string name = folder.filename();
  const std::size_t slash = name.find("--", kRepoPrefix.size());
  if (!name.starts_with(kRepoPrefix) || slash == std::string::npos) return std::nullopt;
  return name.replace(slash, 2, "/").substr(kRepoPrefix.size());
}

std::vector<std::string> RepoCache::repos(const fs::path& cache) {
  std::vector<std::string> found;
  for (const fs::path& folder : entries_of(cache)) {
    if (const auto repo = repo_of(folder)) found.push_back(*repo);
  }
  return found;
}

std::vector<std::string> RepoCache::refs() const {
  std::vector<std::string> found;
  for (const fs::path& file : entries_of<fs::recursive_directory_iterator>(folder_ / "refs")) {
    if (fs::is_regular_file(file)) found.push_back(file.lexically_relative(folder_ / "refs"));
  }
  return found;
}

std::vector<std::string> RepoCache::commits() const {
  std::vector<std::pair<fs::file_time_type, std::string>> dated;
  for (const fs::path& snapshot : entries_of(folder_ / "snapshots")) {
    std::error_code gone;
    dated.emplace_back(fs::last_write_time(snapshot, gone), snapshot.filename());
  }
  std::ranges::sort(dated, std::greater());
  std::vector<std::string> found(dated.size());
  std::ranges::transform(dated, found.begin(), [](const auto& entry) { return entry.second; });
  return found;
}

std::vector<std::string> RepoCache::revisions() const {
  std::vector<std::string> found = refs();
  for (const std::string& commit : commits()) found.push_back(commit);
  return found;
}

// Nothing records which branch a snapshot came from, so only those that a ref names are known to be another's.
std::vector<std::string> RepoCache::history_of(const std::string& revision) const {
  if (commit_of(revision) == revision) return {revision};
  std::vector<std::string> found = commits();
  for (const std::string& ref : refs()) std::erase(found, commit_of(ref));
  found.insert(found.begin(), commit_of(revision));
  return found;
}

std::uintmax_t RepoCache::unfinished_bytes() const {
  std::uintmax_t bytes = 0;
  for (const fs::path& file : entries_of(folder_ / "blobs")) {
    std::error_code finished_meanwhile;
    const std::uintmax_t size = fs::file_size(file, finished_meanwhile);
    if (file.extension() == ".incomplete" && !finished_meanwhile) bytes += size;
  }
  return bytes;
}

std::string RepoCache::commit_of(const std::string& revision) const {
  const std::string commit = read_word(folder_ / "refs" / revision);
  return commit.empty() ? revision : commit;
}

std::string RepoCache::digest_of(const std::string& commit, const std::string& path) const {
  std::error_code no_link;
  std::string digest = read_word(folder_ / "outrider/digests" / commit / path);
  if (!is_digest(digest)) digest = fs::read_symlink(snapshot(commit) / path, no_link).filename();
  if (!is_digest(digest)) digest = listed_digest(folder_ / "trees" / (commit + ".json"), path);
  return is_digest(digest) ? digest : "";
}

bool RepoCache::is_linked(const fs::path& blob) const {
  return std::ranges::any_of(entries_of<fs::recursive_directory_iterator>(folder_ / "snapshots"),
                             [&](const auto& file) {
                               std::error_code no_link;
                               return fs::read_symlink(file, no_link).filename() == blob.filename();
                             });
}

void RepoCache::place(const std::string& commit, const std::string& path, const fs::path& source, bool may_link) const {
  const fs::path file = snapshot(commit) / path;
  const fs::path draft = draft_of(file);
  const bool is_blob = source.parent_path() == blobs();
  std::error_code unsupported;
  if (is_blob && may_link) {
    fs::create_symlink(source.lexically_relative(file.parent_path()), draft, unsupported);
    if (!unsupported) return fs::rename(draft, file);
  }
  if (is_blob && !fs::is_symlink(source) && !is_linked(source)) return fs::rename(source, file);
  fs::create_hard_link(fs::canonical(source), draft, unsupported);
  if (unsupported) fs::copy_file(source, draft);
  fs::rename(draft, file);
}

void RepoCache::record_digest(const std::string& commit, const std::string& path, const std::string& digest) const {
  try {
    if (digest_of(commit, path) != digest) write_word(folder_ / "outrider/digests" / commit / path, digest);
  } catch (const fs::filesystem_error&) {
    return;  // the file is then verified only while the hub can be asked
  }
}

void RepoCache::record(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_word(folder_ / "refs" / revision, commit);
}

}  // namespace outrider::hub
