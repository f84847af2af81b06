#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "formats/hub/client.h"

namespace outrider::hub {

// A temporary folder that looks like a repository to every check that reads no weights. A file of weights has its true
// size and header, and a hole for the rest, so the loader's own checks can run before the download.
class StandIns {
 public:
  // Messages name the folder as `repo`. Throws std::filesystem::filesystem_error if the folder cannot be written.
  explicit StandIns(std::string repo);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

  void add_link(const std::string& path, const std::filesystem::path& real_file) const;
  // Fetches the header by range requests.
  void add_header(Client& client, const RemoteFile& file) const;
  // For checks that ask only whether a file is there. It does not replace one that was added.
  void add_name(const std::string& path) const;

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  // Whether a file of weights begins as its format does.
  [[nodiscard]] bool has_header(const std::string& path) const;

  // `entry` is the file to give `check`, or empty for the folder.
  void run(const std::function<void(const std::filesystem::path&)>& check, const std::string& entry) const;

 private:
  [[nodiscard]] std::filesystem::path make_way(const std::string& path) const;

  std::string repo_;
  std::filesystem::path root_;
  std::filesystem::path folder_;  // inside root_, since the loader also looks one folder up
};

}  // namespace outrider::hub
