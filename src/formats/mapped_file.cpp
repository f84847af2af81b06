#include "formats/mapped_file.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>

namespace outrider {
namespace {

std::string one_line(std::string text) {
  constexpr std::size_t kMaxLength = 1000;
  if (text.size() > kMaxLength) text.replace(kMaxLength, std::string::npos, "...");
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

struct Descriptor {
  explicit Descriptor(int opened) : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  int number;
};

// The files that are mapped now, by their first byte.
class Mappings {
 public:
  void report_with(std::string_view prefix) {
    const std::scoped_lock lock(mutex_);
    prefix_ = prefix;
  }

  void add(const std::byte* start, const std::filesystem::path& path, const struct stat& status) {
    const FileError error(path, "the file was cut short, or could not be read, while it was in use");
    const std::scoped_lock lock(mutex_);
    if (prefix_) files_[start] = {.path = path, .status = status, .error_line = *prefix_ + error.what() + '\n'};
  }

  // A cut within the last page raises no signal: the lost bytes read as zeros.
  void remove(const std::byte* start) {
    const std::scoped_lock lock(mutex_);
    const auto removed = files_.extract(start);
    if (!removed) return;
    const File& file = removed.mapped();
    struct stat now{};
    if (stat(file.path.c_str(), &now) == 0 && now.st_dev == file.status.st_dev && now.st_ino == file.status.st_ino &&
        now.st_size < file.status.st_size) {
      exit_with(file.error_line);
    }
  }

  // The signal handler may take the lock, since no thread reads a mapping while it holds it.
  void exit_if_mapped(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    const auto found = files_.lower_bound(address);
    if (found != files_.end() && address - found->first < found->second.status.st_size) {
      exit_with(found->second.error_line);
    }
  }

 private:
  struct File {
    std::filesystem::path path;
    struct stat status;
    std::string error_line;
  };

  [[noreturn]] static void exit_with(const std::string& line) {
    pollfd room{.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&room, 1, 1000) == 1) {
      [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    }
    _exit(1);
  }

  std::mutex mutex_;
  std::optional<std::string> prefix_;
  std::map<const std::byte*, File, std::greater<>> files_;
};

// It is never destroyed, since a static object may hold a MappedFile.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

void on_bus_error(int number, siginfo_t* signal, void* /*context*/) {
  if (signal->si_code > 0) mappings().exit_if_mapped(static_cast<const std::byte*>(signal->si_addr));
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void exit_when_a_file_is_cut_short(std::string_view prefix) {
  mappings().report_with(prefix);
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

FileError::FileError(const std::filesystem::path& path, std::string_view problem)
    : std::runtime_error(one_line(path.string() + ": " + std::string(problem))) {}

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto system_error = [&] { return FileError(path, std::generic_category().message(errno)); };
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.number < 0 || fstat(file.number, &status) != 0) throw system_error();
  if (!S_ISREG(status.st_mode)) throw FileError(path, "not a regular file");
  if (status.st_size == 0) throw FileError(path, "the file is empty");
  size_ = static_cast<std::size_t>(status.st_size);
  void* const data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.number, 0);
  if (data == MAP_FAILED) throw system_error();
  data_.reset(static_cast<std::byte*>(data), [size = size_](std::byte* start) {
    mappings().remove(start);
    munmap(start, size);
  });
  mappings().add(data_.get(), path, status);
  if (text().starts_with("version https://git-lfs")) {
    throw FileError(path, "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository");
  }
}

void advise_within(std::span<const std::byte> mapped, int advice) {
  static const std::size_t page = sysconf(_SC_PAGESIZE);
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(mapped.data()) % page;
  if (mapped.size() <= skipped) return;
  madvise(const_cast<std::byte*>(mapped.data() + skipped), (mapped.size() - skipped) / page * page, advice);
}

// Page faults would read a little at a time, so the pages that come next are asked for by name.
void read_ahead(std::span<const std::byte> bytes, const std::stop_token& stop) {
  constexpr std::size_t kPiece = 128 << 10;  // the kernel reads no more for one request by default
  constexpr std::size_t kAhead = 64 * kPiece;
  const std::size_t page = sysconf(_SC_PAGESIZE);
  const std::size_t before = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  auto* const start = const_cast<std::byte*>(bytes.data() - before);
  const std::size_t size = before + bytes.size();
  for (std::size_t at = 0, asked = 0; at < size && !stop.stop_requested(); at += page) {
    for (; asked < std::min(at + kAhead, size); asked += kPiece) {
      madvise(start + asked, std::min(kPiece, size - asked), MADV_WILLNEED);
    }
    static_cast<void>(*static_cast<const volatile std::byte*>(start + at));
  }
}

}  // namespace outrider
