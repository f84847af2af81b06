#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "engine/memory/block_files.h"
#include "engine/memory/copier.h"
#include "engine/memory/fetches.h"
#include "engine/memory/prefix_cache.h"

namespace outrider {

struct DiskOptions {
  std::filesystem::path cache_dir;
  std::size_t bytes = 0;
  Digest identity{};  // of all that decides a page's bits, besides the prompt
};

// The prefix cache's tier on disk. It writes the cache's entries one at a time, the newest first.
// A page's key is a hash of the key before it and of its own tokens and images, starting from the identity and the
// scope. So prefixes share the files of their common pages, and a turn writes only its new ones.
class DiskTier {
 public:
  struct Match {
    int length = 0;
    bool fork = false;
    std::vector<Digest> pages;
  };

  DiskTier(ops::Device& device, PagePool& pool, PrefixCache& prefixes, const DiskOptions& options);

  // Gives the longest part of the prefix that the disk has, if that is longer than `beyond`. It reads no file.
  [[nodiscard]] Match find(const Prefix& prefix, int beyond) const;
  [[nodiscard]] Fetches::Source source(const Match& match);
  // Starts to remove every page and snapshot of the prompt.
  void discard(const Prefix& prompt);

  // Takes note of the jobs that have ended, and starts to write another entry if none is being written.
  void poll();
  // Waits for a job, if there is one, and starts no other entry.
  void wait() { copier_.wait(); }
  // Writes the entries that are left, for a bounded time.
  void flush();
  [[nodiscard]] const Copier& copier() const { return copier_; }

 private:
  struct Save;

  [[nodiscard]] std::size_t snapshot_parts() const;
  [[nodiscard]] bool has_snapshot(Hasher& hasher, const Digest& last_page, bool fork) const;
  void list_blocks(Save& save);
  void remove_passed(const Save& save);
  void start_save();
  void write_more(const std::shared_ptr<Save>& save);
  void end_save(const std::shared_ptr<Save>& save, const std::string& error);

  PagePool& pool_;
  PrefixCache& prefixes_;
  Digest identity_;
  BlockFiles files_;
  bool saving_ = false;
  bool failing_ = false;  // the last entry could not be written, and the log has said so
  Copier copier_;         // the last, since its jobs use the others
};

}  // namespace outrider
