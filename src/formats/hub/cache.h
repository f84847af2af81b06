// One repository's part of the standard Hugging Face cache:
//   models--OWNER--NAME/blobs/DIGEST             a file's content
//   models--OWNER--NAME/snapshots/COMMIT/PATH    a link to a blob or, where there are no links, the file itself
//   models--OWNER--NAME/refs/REVISION            the commit that a branch or tag last meant
//   models--OWNER--NAME/trees/COMMIT.json        huggingface_hub's copy of a listing, which is only read here
// and what only Outrider keeps there:
//   models--OWNER--NAME/outrider/digests/COMMIT/PATH    the digest of a file that is no link
//   models--OWNER--NAME/outrider/verified/              the Verifier's stamps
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
  // Those that have a snapshot, the latest first.
  [[nodiscard]] std::vector<std::string> commits() const;
  // The commit that the revision last meant, and then those that it may have meant before.
  [[nodiscard]] std::vector<std::string> history_of(const std::string& revision) const;
  [[nodiscard]] std::uintmax_t unfinished_bytes() const;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path blobs() const { return folder_ / "blobs"; }
  [[nodiscard]] std::filesystem::path blob(const std::string& digest) const { return blobs() / digest; }
  [[nodiscard]] std::filesystem::path partial_blob(const std::string& digest) const {
    return blob(digest + ".incomplete");
  }
  // Whoever writes or moves a blob holds flock() on this file.
  [[nodiscard]] std::filesystem::path lock(const std::string& digest) const { return locks_ / (digest + ".lock"); }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  [[nodiscard]] std::filesystem::path stamps() const { return folder_ / "outrider/verified"; }
  // The revision itself if none is recorded, since it may be a commit.
  [[nodiscard]] std::string commit_of(const std::string& revision) const;
  // The digest that a snapshot's file should have. Empty if nothing in the cache says.
  [[nodiscard]] std::string digest_of(const std::string& commit, const std::string& path) const;

  // Puts `source`, a blob or another snapshot's file, in a snapshot. Where no link is made, a blob that no snapshot
  // links to is moved there.
  void place(const std::string& commit, const std::string& path, const std::filesystem::path& source,
             bool may_link) const;
  // Does nothing if the cache says so already, or is read-only.
  void record_digest(const std::string& commit, const std::string& path, const std::string& digest) const;
  void record(const std::string& revision, const std::string& commit) const;

 private:
  [[nodiscard]] std::vector<std::string> refs() const;
  [[nodiscard]] bool is_linked(const std::filesystem::path& blob) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace outrider::hub
