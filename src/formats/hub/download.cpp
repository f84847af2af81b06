#include "formats/hub/download.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>
#include <utility>
#include <vector>

#include "formats/hub/digest.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

class OpenFile {
 public:
  explicit OpenFile(fs::path path) : path_(std::move(path)) {
    fs::create_directories(path_.parent_path());
    descriptor_ = checked(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  [[nodiscard]] bool try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }
  // A file system with no locks fails at once, and the digest still guards the result.
  void lock() const { flock(descriptor_, LOCK_EX); }
  void clear() const { checked(ftruncate(descriptor_, 0)); }
  void sync() const { checked(fsync(descriptor_)); }

  [[nodiscard]] std::string_view read(std::span<char> buffer) const {
    return {buffer.data(), static_cast<std::size_t>(checked(::read(descriptor_, buffer.data(), buffer.size())))};
  }

  void append(std::string_view bytes) const {
    while (!bytes.empty()) bytes.remove_prefix(checked(write(descriptor_, bytes.data(), bytes.size())));
  }

 private:
  ssize_t checked(ssize_t result) const {  // NOLINT(modernize-use-nodiscard): often called for the check alone
    if (result < 0) throw fs::filesystem_error("cannot write", path_, std::error_code(errno, std::generic_category()));
    return result;
  }

  fs::path path_;
  int descriptor_ = -1;
};

class BlobLock {
 public:
  BlobLock(const RepoCache& cache, const RemoteFile& file, const Reporter& reporter) : lock_(cache.lock(file.digest)) {
    if (lock_.try_lock()) return;
    reporter.note(fmt::format("waiting for another process that is downloading {}", file.path));
    lock_.lock();
  }

 private:
  OpenFile lock_;
};

// The bytes received so far, on disk and in a running digest.
class PartialBlob {
 public:
  PartialBlob(const fs::path& path, const RemoteFile& remote)
      : file_(path), remote_(remote), digest_(remote.digest, remote.size) {
    std::vector<char> buffer(std::size_t{1} << 20);
    for (std::string_view bytes; !(bytes = file_.read(buffer)).empty();) count(bytes);
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }

  void restart() {
    file_.clear();
    digest_ = DigestCheck(remote_.digest, remote_.size);
    size_ = 0;
  }

  void append(std::string_view bytes) {
    file_.append(bytes);
    count(bytes);
  }

  // Whether the file is on the disk and is what the hub listed. If not, it is emptied.
  bool finish() {
    if (!digest_.holds()) {
      restart();
      return false;
    }
    file_.sync();
    return true;
  }

 private:
  void count(std::string_view bytes) {
    digest_.add(bytes);
    size_ += bytes.size();
  }

  OpenFile file_;
  const RemoteFile& remote_;
  DigestCheck digest_;
  std::uint64_t size_ = 0;
};

void receive_rest(Client& client, const RemoteFile& file, PartialBlob& partial, const Reporter& reporter) {
  if (partial.size() >= file.size) return;
  reporter.progress(file.path, partial.size(), file.size);
  try {
    client.read(file, {.begin = partial.size()}, [&](std::uint64_t offset, std::string_view bytes) {
      if (offset != partial.size()) partial.restart();
      partial.append(bytes);
      reporter.progress(file.path, partial.size(), file.size);
    });
  } catch (const TransientError& error) {
    throw std::runtime_error(fmt::format("the download of {} stopped at byte {} of {} ({}); run again to resume",
                                         file.path, partial.size(), file.size, error.what()));
  }
}

}  // namespace

std::optional<fs::path> Downloader::find(const std::string& path) {
  const RemoteFile& file = client_.file(path);
  const auto is_intact = [&](const fs::path& place) {
    std::error_code absent;
    return fs::file_size(place, absent) == file.size && verifier_.matches(place, file.digest);
  };
  for (const fs::path& place : {snapshot() / path, cache_.blob(file.digest)}) {
    if (is_intact(place)) return place;
  }
  // A cache without links keeps a file that has not changed under the commit that it came with.
  for (const std::string& commit : cache_.commits()) {
    fs::path place = cache_.snapshot(commit) / path;
    if (!fs::is_symlink(place) && cache_.digest_of(commit, path) == file.digest && is_intact(place)) return place;
  }
  return std::nullopt;
}

fs::path Downloader::find_or_download(const RemoteFile& file) {
  if (const std::optional<fs::path> place = find(file.path)) return *place;
  fs::path blob = cache_.blob(file.digest);
  if (fs::exists(blob) || fs::exists(snapshot() / file.path)) {
    reporter_.note(fmt::format("downloading {} again: the cached file is damaged or was changed", file.path));
  }
  check_room({&file.path, 1});
  PartialBlob partial(cache_.partial_blob(file.digest), file);
  // The fault may lie in bytes from an earlier run, so a resumed file gets a second try from its start.
  for (bool resumed = partial.size() > 0;; resumed = false) {
    receive_rest(client_, file, partial, reporter_);
    if (partial.finish()) break;
    if (!resumed) throw std::runtime_error(fmt::format("{} arrived damaged: its checksum is not the hub's", file.path));
  }
  fs::rename(cache_.partial_blob(file.digest), blob);
  verifier_.vouch_for(blob, file.digest);
  return blob;
}

fs::path Downloader::fetch(const std::string& path) {
  // A cache that has the file may be read-only, so the lock is taken only for writing.
  if (const std::optional<fs::path> place = find(path)) return *place;
  const BlobLock lock(cache_, client_.file(path), reporter_);
  return find_or_download(client_.file(path));
}

void Downloader::place(const std::string& path) {
  const RemoteFile& file = client_.file(path);
  const fs::path target = snapshot() / path;
  if (find(path) != target) {
    const BlobLock lock(cache_, file, reporter_);
    if (const fs::path source = find_or_download(file); source != target) {
      cache_.place(client_.commit(), path, source, may_link_);
      verifier_.vouch_for(target, file.digest);
    }
  }
  cache_.record_digest(client_.commit(), path, file.digest);
}

void Downloader::check_room(std::span<const std::string> paths) const {
  std::uint64_t missing = 0;
  for (const std::string& path : paths) {
    const RemoteFile& file = client_.file(path);
    std::error_code absent;
    const std::uint64_t received = fs::file_size(cache_.partial_blob(file.digest), absent);
    missing += file.size - (absent ? 0 : std::min(file.size, received));
  }
  // huggingface_hub calls a repository without the second folder corrupt.
  for (const fs::path& folder : {cache_.blobs(), snapshot().parent_path()}) fs::create_directories(folder);
  if (const std::uint64_t free = fs::space(cache_.blobs()).available; free < missing) {
    throw std::runtime_error(fmt::format("{}{} {:.1f} MB more, and {} has {:.1f} MB free", paths.front(),
                                         paths.size() == 1 ? " needs" : " and the other shards need", missing / 1e6,
                                         cache_.blobs().native(), free / 1e6));
  }
}

}  // namespace outrider::hub
