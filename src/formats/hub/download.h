#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "formats/hub/cache.h"
#include "formats/hub/client.h"
#include "formats/hub/reporter.h"
#include "formats/hub/verifier.h"

namespace outrider::hub {

// Brings files of the client's commit into the cache. A blob gets its name only once its digest is right; until then
// its bytes wait in DIGEST.incomplete, where a later call goes on.
class Downloader {
 public:
  Downloader(Client& client, const RepoCache& cache, Verifier& verifier, bool may_link, const Reporter& reporter)
      : client_(client), cache_(cache), verifier_(verifier), may_link_(may_link), reporter_(reporter) {}

  // Where the cache has the file's content undamaged, if anywhere.
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& path);
  // Downloads it if there is no such place. The commit's snapshot does not change.
  std::filesystem::path fetch(const std::string& path);
  // Fetches it and puts it in the commit's snapshot.
  void place(const std::string& path);

  [[nodiscard]] std::filesystem::path snapshot() const { return cache_.snapshot(client_.commit()); }
  // Throws if the disk has no room for what these files still lack.
  void check_room(std::span<const std::string> paths) const;

 private:
  // The caller holds the blob's lock.
  std::filesystem::path find_or_download(const RemoteFile& file);

  Client& client_;
  const RepoCache& cache_;
  Verifier& verifier_;
  bool may_link_;
  const Reporter& reporter_;
};

}  // namespace outrider::hub
