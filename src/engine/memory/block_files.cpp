#include "engine/memory/block_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include "formats/mapped_file.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::system_clock;

constexpr std::size_t kKeyDigits = 2 * sizeof(Digest);
constexpr auto kLongestWrite = std::chrono::minutes(1);  // an unfinished file that is older has lost its writer

struct Header {
  std::array<char, 12> magic{"outrider kv"};
  std::uint32_t version = BlockFiles::kVersion;
  Digest key{};
  Checksum sum{};

  bool operator==(const Header&) const = default;
};

struct Closer {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Closer>;

FileError system_error(const fs::path& path) { return {path, std::generic_category().message(errno)}; }

// File systems count in blocks.
std::size_t on_disk(std::size_t file_bytes) {
  constexpr std::size_t kBlock = 4096;
  return (file_bytes + kBlock - 1) / kBlock * kBlock;
}

std::array<timespec, 2> file_times(Clock::time_point time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time.time_since_epoch());
  const timespec both{seconds.count(), std::chrono::nanoseconds(time.time_since_epoch() - seconds).count()};
  return {both, both};
}

// An unfinished file has more after its key.
std::optional<Digest> key_in(std::string_view name) {
  if (name.size() < kKeyDigits || name.find_first_not_of("0123456789abcdef") < kKeyDigits) return std::nullopt;
  Digest key{};
  for (std::size_t i = 0; i < key.size(); ++i) std::from_chars(&name[2 * i], &name[2 * i] + 2, key[i], 16);
  return key;
}

// Beyond `ulimit -f`, a write then fails, where it would have ended the process.
void block_file_size_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

fs::path BlockFiles::make_folder(const fs::path& cache_dir) {
  std::error_code error;
  fs::create_directories(cache_dir, error);
  if (error) throw FileError(cache_dir, "the cache folder cannot be made: " + error.message());
  fs::path folder = fs::absolute(cache_dir) / "prefixes";
  struct stat status{};
  if ((mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(folder.c_str(), &status) != 0) {
    throw system_error(folder);
  }
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid()) {
    throw FileError(folder, "the prefix cache holds what prompts say, so this must be a folder of this user's own");
  }
  if (chmod(folder.c_str(), S_IRWXU) != 0) throw system_error(folder);
  return folder;
}

BlockFiles::BlockFiles(const fs::path& cache_dir, std::size_t limit) : folder_(make_folder(cache_dir)), limit_(limit) {
  trim(limit);
}

fs::path BlockFiles::path_of(const Digest& key) const { return folder_ / fmt::format("{:02x}", fmt::join(key, "")); }

bool BlockFiles::has(const Digest& key) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::binary_search(keys_, key);
}

void BlockFiles::forget(const Digest& key) {
  const std::scoped_lock lock(mutex_);
  const auto [first, last] = std::ranges::equal_range(keys_, key);
  keys_.erase(first, last);
}

void BlockFiles::remove(const Digest& key) {
  forget(key);
  unlink(path_of(key).c_str());
}

void BlockFiles::trim(std::size_t limit) {
  struct Found {
    Clock::time_point used;
    std::size_t bytes;
    std::string name;
    Digest key;
  };
  std::vector<Found> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    const std::optional<Digest> key = key_in(name);
    struct stat status{};
    if (!key || lstat(entry.path().c_str(), &status) != 0) continue;
    const auto used = Clock::from_time_t(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec);
    files.push_back({used, on_disk(status.st_size), name, *key});
  }
  std::ranges::sort(files, std::greater(), &Found::used);
  std::vector<Digest> keys;
  std::size_t total = 0;
  for (const Found& file : files) {
    const bool finished = file.name.size() == kKeyDigits;
    const bool abandoned = !finished && file.used + kLongestWrite < Clock::now();
    if (!abandoned) total += file.bytes;
    if (abandoned || total > limit) {
      unlink((folder_ / file.name).c_str());
    } else if (finished) {
      keys.push_back(file.key);
    }
  }
  std::ranges::sort(keys);
  const std::scoped_lock lock(mutex_);
  keys_.swap(keys);
}

std::vector<std::size_t> BlockFiles::prepare(std::span<const Block> blocks) {
  std::size_t total = 0;
  for (const Block& block : blocks) total += on_disk(sizeof(Header) + block.bytes);
  if (total > limit_) {
    throw std::runtime_error(fmt::format("it takes {} MiB, which is more than --cache-dir-mb", (total >> 20) + 1));
  }
  // The user may have cleared the cache.
  make_folder(folder_.parent_path());
  std::vector<std::size_t> missing;
  std::size_t needed = 0;
  bool all_known = true;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const fs::path path = path_of(blocks[i].key);
    const std::size_t bytes = sizeof(Header) + blocks[i].bytes;
    std::error_code absent;
    if (fs::file_size(path, absent) != bytes ||
        utimensat(AT_FDCWD, path.c_str(), file_times(blocks[i].used).data(), 0) != 0) {
      missing.push_back(i);
      needed += on_disk(bytes);
    }
    all_known = all_known && has(blocks[i].key);
  }
  if (needed > 0 || !all_known) trim(limit_ - needed);
  return missing;
}

void BlockFiles::read(const Digest& key, std::span<std::byte> to) {
  const fs::path path = path_of(key);
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) {
    const FileError error = system_error(path);
    forget(key);
    throw FileError(error);
  }
  Header header;
  if (std::fread(&header, sizeof header, 1, file.get()) != 1 || std::fread(to.data(), to.size(), 1, file.get()) != 1 ||
      header != Header{.key = key, .sum = checksum(to)}) {
    remove(key);
    throw FileError(path, "the file is damaged");
  }
}

// There is no fsync(): after a power cut, the checksum finds what did not reach the disk.
void BlockFiles::write(const Block& block, std::span<const std::byte> from) {
  block_file_size_signal();
  const fs::path path = path_of(block.key);
  std::string unfinished = path.native() + ".XXXXXX";
  const int descriptor = mkostemp(unfinished.data(), O_CLOEXEC);
  if (descriptor < 0) throw system_error(folder_);
  File file(fdopen(descriptor, "wb"));
  const Header header{.key = block.key, .sum = checksum(from)};
  if (!file || std::fwrite(&header, sizeof header, 1, file.get()) != 1 ||
      std::fwrite(from.data(), from.size(), 1, file.get()) != 1 || std::fclose(file.release()) != 0 ||
      utimensat(AT_FDCWD, unfinished.c_str(), file_times(block.used).data(), 0) != 0 ||
      std::rename(unfinished.c_str(), path.c_str()) != 0) {
    const FileError error = system_error(folder_);
    unlink(unfinished.c_str());
    throw FileError(error);
  }
  const std::scoped_lock lock(mutex_);
  const auto place = std::ranges::lower_bound(keys_, block.key);
  if (place == keys_.end() || *place != block.key) keys_.insert(place, block.key);
}

}  // namespace outrider
