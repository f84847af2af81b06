#include "cli/downloads.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>

#include "cli/console.h"
#include "formats/hub/remove.h"

namespace outrider::cli {
namespace {

std::string in_units(double bytes) {
  if (bytes >= 1e9) return fmt::format("{:.2f} GB", bytes / 1e9);
  return bytes >= 1e6 ? fmt::format("{:.1f} MB", bytes / 1e6) : fmt::format("{:.1f} kB", bytes / 1e3);
}

// On a terminal, one line that is redrawn; in a log, a line every ten seconds and when a file is done.
class DownloadProgress {
 public:
  DownloadProgress() = default;
  DownloadProgress(const DownloadProgress&) = delete;
  DownloadProgress& operator=(const DownloadProgress&) = delete;
  ~DownloadProgress();

  void show(const std::string& path, std::uint64_t done, std::uint64_t total);
  void end_line();

 private:
  using Clock = std::chrono::steady_clock;

  std::string path_;
  std::uint64_t first_done_ = 0;
  Clock::time_point started_;
  Clock::time_point next_line_;
  bool line_open_ = false;
};

DownloadProgress::~DownloadProgress() { end_line(); }

void DownloadProgress::show(const std::string& path, std::uint64_t done, std::uint64_t total) {
  using std::chrono_literals::operator""ms;
  const Clock::time_point now = Clock::now();
  const bool redraws = is_terminal(stderr);
  if (path != path_ || done < first_done_) {
    path_ = path;
    first_done_ = done;
    started_ = now;
    next_line_ = now + (redraws ? 0ms : 1000ms);
  }
  if (now < next_line_ && done < total) return;
  next_line_ = now + (redraws ? 100ms : 10000ms);

  std::string line =
      fmt::format("downloading {}: {}% of {}", path.substr(path.rfind('/') + 1), done * 100 / total, in_units(total));
  if (const double seconds = std::chrono::duration<double>(now - started_).count(); seconds > 1 && done > first_done_) {
    const double speed = (done - first_done_) / seconds;
    line += fmt::format(", {}/s", in_units(speed));
    if (done < total) line += fmt::format(", {:.0f} s left", (total - done) / speed);
  }
  if (!redraws) {
    note(line);
    return;
  }
  // With wrapping off, a line too long for the window is still redrawn in place.
  std::fputs(fmt::format("\r\x1b[?7l{}\x1b[K\x1b[?7h", one_line(line)).c_str(), stderr);
  line_open_ = true;
  if (done == total) end_line();
}

void DownloadProgress::end_line() {
  if (line_open_) std::fputc('\n', stderr);
  line_open_ = false;
}

}  // namespace

hub::LocalModel fetch_model(const std::string& model, const hub::FetchOptions& options) {
  DownloadProgress progress;
  hub::Reporter reporter{.note = [&](const std::string& line) {
    progress.end_line();
    note(line);
  }};
  if (hub::settings_from_environment(hub::Site::HuggingFace).shows_progress) {
    reporter.progress = std::bind_front(&DownloadProgress::show, &progress);
  }
  return hub::resolve_model(model, reporter, options);
}

void list_models() {
  const std::vector<hub::CachedModel> models = hub::cached_models();
  if (models.empty()) note("no model is downloaded; outrider pull MODEL fetches one");
  std::size_t width = 0;
  for (const hub::CachedModel& model : models) width = std::max(width, model.name.size());
  for (const hub::CachedModel& model : models) {
    print(stdout, fmt::format("{:{}}  {:>9}  {}\n", model.name, width, in_units(model.bytes),
                              model.path.empty() ? "unfinished; pull it again to resume" : model.path.native()));
  }
}

void remove_model(const std::string& model) {
  const hub::Removal removal = hub::remove_model(model);
  print(stdout, fmt::format("removed {}, which freed {}\n", removal.name, in_units(removal.bytes)));
}

}  // namespace outrider::cli
