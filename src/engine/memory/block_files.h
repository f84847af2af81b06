// The prefix cache's folder. Each page, and each page-sized part of a snapshot, is a file that is named by its key and
// checks itself. There is no index and no lock: a file appears whole, by a rename, and any process may remove any.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>
#include <vector>

#include "engine/memory/hashes.h"

namespace outrider {

// Any thread may call it.
class BlockFiles {
 public:
  static constexpr std::uint32_t kVersion = 1;

  struct Block {
    Digest key{};
    std::size_t bytes = 0;
    std::chrono::system_clock::time_point used;  // the least recently used file goes first
  };

  // Gives the folder of the files inside `cache_dir`, and makes it its owner's alone. Throws FileError.
  static std::filesystem::path make_folder(const std::filesystem::path& cache_dir);

  // Trims the folder to `limit` bytes, whichever models its files are for. Throws FileError.
  BlockFiles(const std::filesystem::path& cache_dir, std::size_t limit);

  // This does not touch the disk. It learns of other processes' files when this one next writes.
  [[nodiscard]] bool has(const Digest& key) const;
  // Marks those of the blocks that have files as used, makes room for the others and gives their indices.
  // Throws if all of them together exceed the limit.
  std::vector<std::size_t> prepare(std::span<const Block> blocks);
  // These two throw FileError. A file that is not what write() wrote for the key is removed.
  void read(const Digest& key, std::span<std::byte> to);
  void write(const Block& block, std::span<const std::byte> from);
  void remove(const Digest& key);
  // Leaves the file, but has() no longer finds it.
  void forget(const Digest& key);

 private:
  [[nodiscard]] std::filesystem::path path_of(const Digest& key) const;
  void trim(std::size_t limit);

  std::filesystem::path folder_;
  std::size_t limit_;
  mutable std::mutex mutex_;
  std::vector<Digest> keys_;  // sorted
};

}  // namespace outrider
