#include "formats/hub/cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <system_error>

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

std::vector<std::string> RepoCache::revisions() const {
  std::vector<std::string> found;
  for (const fs::path& file : entries_of<fs::recursive_directory_iterator>(folder_ / "refs")) {
    if (fs::is_regular_file(file)) found.push_back(file.lexically_relative(folder_ / "refs"));
  }
  for (const fs::path& snapshot : entries_of(folder_ / "snapshots")) found.push_back(snapshot.filename());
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
  std::string commit;
  return std::ifstream(folder_ / "refs" / revision) >> commit ? commit : revision;
}

void RepoCache::link(const std::string& commit, const std::string& path, const std::string& digest) const {
  const fs::path file = snapshot(commit) / path;
  const fs::path draft = draft_of(file);
  fs::create_symlink(blob(digest).lexically_relative(file.parent_path()), draft);
  fs::rename(draft, file);
}

void RepoCache::record(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path file = folder_ / "refs" / revision;
  const fs::path draft = draft_of(file);
  if (!(std::ofstream(draft) << commit << std::flush)) {
    throw fs::filesystem_error("cannot write", file, std::error_code(errno, std::generic_category()));
  }
  fs::rename(draft, file);
}

}  // namespace outrider::hub
