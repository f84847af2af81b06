#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/hub/cache.h"
#include "formats/hub/reporter.h"

namespace outrider::hub {

// Whether cached files still have their digests. A large file is read once and gets a stamp: an empty file that is
// named by the digest, the size and the times of the last change. Every write moves the ctime, which no program can set
// back, so while the stamp fits only the medium itself can have changed the file.
class Verifier {
 public:
  Verifier(const RepoCache& cache, bool trusts_stamps, const Reporter& reporter);

  // False for a file that is missing or cannot be read.
  [[nodiscard]] bool matches(const std::filesystem::path& file, const std::string& digest);
  // Stamps a file whose digest the caller has just seen.
  void vouch_for(const std::filesystem::path& file, const std::string& digest);

 private:
  std::vector<std::filesystem::path> stamp_folders_;  // the later ones serve a cache that is read-only
  bool trusts_stamps_;
  const Reporter& reporter_;
  std::map<std::string, bool> verdicts_;  // by the stamp's name
};

}  // namespace outrider::hub
