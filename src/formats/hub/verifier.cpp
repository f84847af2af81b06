#include "formats/hub/verifier.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <optional>
#include <thread>

#include "formats/hub/digest.h"
#include "formats/hub/settings.h"

namespace outrider::hub {
namespace {

namespace fs = std::filesystem;
using std::chrono::nanoseconds;

constexpr std::uint64_t kAlwaysHashedBytes = std::uint64_t{16} << 20;
constexpr std::uint64_t kSlowBytes = std::uint64_t{1} << 30;
constexpr std::chrono::milliseconds kKernelTick{12};  // file times move in steps of at most 10 ms

struct FileState {
  std::uint64_t size = 0;
  nanoseconds modified{};
  nanoseconds changed{};

  bool operator==(const FileState&) const = default;
  [[nodiscard]] std::string stamp_name(const std::string& digest) const {
    return fmt::format("{}-{}-{}-{}", digest, size, modified.count(), changed.count());
  }
};

std::optional<FileState> state_of(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const auto time = [](const timespec& at) { return std::chrono::seconds(at.tv_sec) + nanoseconds(at.tv_nsec); };
  return FileState{static_cast<std::uint64_t>(status.st_size), time(status.st_mtim), time(status.st_ctim)};
}

bool has_digest(const fs::path& file, std::uint64_t size, const std::string& digest) {
  DigestCheck check(digest, size);
  std::vector<char> buffer(std::size_t{1} << 20);
  for (std::ifstream stream(file, std::ios::binary); stream;) {
    stream.read(buffer.data(), std::ssize(buffer));
    check.add({buffer.data(), static_cast<std::size_t>(stream.gcount())});
  }
  return check.holds();
}

}  // namespace

Verifier::Verifier(const RepoCache& cache, bool trusts_stamps, const Reporter& reporter)
    : stamp_folders_{cache.stamps(), user_cache_folder() / "outrider/verified"},
      trusts_stamps_(trusts_stamps),
      reporter_(reporter) {}

bool Verifier::matches(const fs::path& file, const std::string& digest) {
  const std::optional<FileState> state = state_of(file);
  if (!state) return false;
  if (state->size <= kAlwaysHashedBytes) return has_digest(file, state->size, digest);
  const std::string name = state->stamp_name(digest);
  if (const auto known = verdicts_.find(name); known != verdicts_.end()) return known->second;
  // A second write in the same tick of the file system's clock leaves the ctime as it is, so a stamp must be later.
  const auto has_stamp = [&](const fs::path& folder) {
    const std::optional<FileState> stamp = state_of(folder / name);
    return stamp && stamp->modified > state->changed;
  };
  if (trusts_stamps_ && std::ranges::any_of(stamp_folders_, has_stamp)) return true;

  if (state->size >= kSlowBytes) reporter_.note(fmt::format("reading {} to verify it", file.filename().native()));
  if (!has_digest(file, state->size, digest)) {
    std::error_code absent;
    for (const fs::path& folder : stamp_folders_) fs::remove(folder / name, absent);
    return verdicts_[name] = false;
  }
  if (state_of(file) == state) vouch_for(file, digest);
  return true;
}

void Verifier::vouch_for(const fs::path& file, const std::string& digest) {
  const std::optional<FileState> state = state_of(file);
  if (!state || state->size <= kAlwaysHashedBytes) return;
  const std::string name = state->stamp_name(digest);
  verdicts_[name] = true;
  std::this_thread::sleep_for(kKernelTick);
  for (const fs::path& folder : stamp_folders_) {
    std::error_code read_only;
    fs::create_directories(folder, read_only);
    if (std::ofstream(folder / name)) return;
  }
}

}  // namespace outrider::hub
