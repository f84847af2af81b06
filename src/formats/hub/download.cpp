#include "formats/hub/download.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;

constexpr int kTriesWithoutProgress = 3;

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

// The bytes received so far, on disk and in a running digest.
class PartialBlob {
 public:
  PartialBlob(const fs::path& path, const RemoteFile& remote) : file_(path), remote_(remote) {
    start_digest();
    std::vector<char> buffer(std::size_t{1} << 20);
    for (std::string_view bytes; !(bytes = file_.read(buffer)).empty();) count(bytes);
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }

  void restart() {
    file_.clear();
    start_digest();
  }

  void append(std::string_view bytes) {
    file_.append(bytes);
    count(bytes);
  }

  // Whether the file is on the disk and is what the hub listed. If not, it is emptied.
  bool finish() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned length = 0;
    EVP_DigestFinal_ex(digest_.get(), digest.data(), &length);
    if (fmt::format("{:02x}", fmt::join(std::span(digest).first(length), "")) != remote_.digest) {
      restart();
      return false;
    }
    file_.sync();
    return true;
  }

 private:
  void start_digest() {
    size_ = 0;
    const bool is_git_blob = remote_.digest.size() == kSha1Digits;
    EVP_DigestInit_ex(digest_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr);
    if (is_git_blob) {
      const std::string header = fmt::format("blob {}", remote_.size);
      EVP_DigestUpdate(digest_.get(), header.c_str(), header.size() + 1);
    }
  }

  void count(std::string_view bytes) {
    EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
    size_ += bytes.size();
  }

  OpenFile file_;
  const RemoteFile& remote_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> digest_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  std::uint64_t size_ = 0;
};

void receive_rest(const Client& client, const RemoteFile& file, PartialBlob& partial, const Reporter& reporter) {
  const BodySink sink = [&](std::uint64_t offset, std::string_view bytes) {
    if (offset != partial.size()) partial.restart();
    if (offset + bytes.size() > file.size) {
      throw std::runtime_error(
          fmt::format("the hub sends more of {} than the {} bytes it lists", file.path, file.size));
    }
    partial.append(bytes);
    reporter.progress(file.path, partial.size(), file.size);
  };
  std::uint64_t furthest = partial.size();
  for (int tries = 1; partial.size() < file.size; ++tries) {
    try {
      reporter.progress(file.path, partial.size(), file.size);
      client.read(file, partial.size(), sink);
      if (partial.size() < file.size) throw TransientError("the reply ended early");
    } catch (const TransientError& error) {
      if (partial.size() > furthest) tries = 0;
      furthest = std::max(furthest, partial.size());
      if (tries == kTriesWithoutProgress) {
        throw std::runtime_error(fmt::format("the download of {} stopped at byte {} of {} ({}); run again to resume",
                                             file.path, partial.size(), file.size, error.what()));
      }
      std::this_thread::sleep_for(std::chrono::seconds(tries));
    }
  }
}

}  // namespace

void download_blob(const Client& client, const RemoteFile& file, const RepoCache& cache, const Reporter& reporter) {
  const OpenFile lock(cache.lock(file.digest));
  if (!lock.try_lock()) {
    reporter.note(fmt::format("waiting for another process that is downloading {}", file.path));
    lock.lock();
  }
  const fs::path blob = cache.blob(file.digest);
  if (std::error_code absent; fs::file_size(blob, absent) == file.size) return;

  const fs::path waiting = cache.blob(file.digest + ".incomplete");
  PartialBlob partial(waiting, file);
  const std::uint64_t missing = file.size - std::min(file.size, partial.size());
  if (const std::uint64_t free = fs::space(waiting).available; free < missing) {
    throw std::runtime_error(fmt::format("{} needs {:.1f} MB more, and {} has {:.1f} MB free", file.path, missing / 1e6,
                                         blob.parent_path().native(), free / 1e6));
  }

  // The fault may lie in bytes from an earlier run, so a resumed file gets a second try from its start.
  for (bool resumed = partial.size() > 0;; resumed = false) {
    receive_rest(client, file, partial, reporter);
    if (partial.finish()) break;
    if (!resumed) throw std::runtime_error(fmt::format("{} arrived damaged: its checksum is not the hub's", file.path));
  }
  fs::rename(waiting, blob);
}

}  // namespace outrider::hub
