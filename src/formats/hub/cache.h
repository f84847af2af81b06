// One repository's part of the standard Hugging Face cache:
//   models--OWNER--NAME/blobs/DIGEST             a file's content
//   models--OWNER--NAME/snapshots/COMMIT/PATH    a link to a blob
//   models--OWNER--NAME/refs/REVISION            the commit that a branch or tag last meant
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace outrider::hub {

class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache, std::string repo);

  // The owner/name of each repository there.
  static std::vector<std::string> repos(const std::filesystem::path& cache);
  // The owner/name, if this is a repository's folder.
  static std::optional<std::string> repo_of(const std::filesystem::path& folder);
  // The recorded branches and tags, and then the commits that have a snapshot.
  [[nodiscard]] std::vector<std::string> revisions() const;
  [[nodiscard]] std::uintmax_t unfinished_bytes() const;

  [[nodiscard]] std::filesystem::path blob(const std::string& digest) const { return folder_ / "blobs" / digest; }
  // Whoever writes a blob holds flock() on this file.
  [[nodiscard]] std::filesystem::path lock(const std::string& digest) const { return locks_ / (digest + ".lock"); }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  // The revision itself if none is recorded, since it may be a commit.
  [[nodiscard]] std::string commit_of(const std::string& revision) const;

  void link(const std::string& commit, const std::string& path, const std::string& digest) const;
  void record(const std::string& revision, const std::string& commit) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace outrider::hub
