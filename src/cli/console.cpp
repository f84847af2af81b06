#include "cli/console.h"

#include <fcntl.h>
#include <spdlog/sinks/ansicolor_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include "cli/log_queue.h"

namespace outrider::cli {
namespace {

// A note waits this long to be written, which keeps it in order with a progress line. The exit waits as long.
constexpr std::chrono::milliseconds kDrainTime{250};

LogQueue* log_queue = nullptr;

bool is_control(unsigned char c) { return c < ' ' || c == 0x7F; }

void log_to(std::FILE* stream) {
  using Sink = spdlog::sinks::ansicolor_sink<spdlog::details::console_mutex>;
  const auto colours = Sink(stderr, spdlog::color_mode::automatic).should_color() ? spdlog::color_mode::always
                                                                                  : spdlog::color_mode::never;
  spdlog::set_default_logger(std::make_shared<spdlog::logger>("outrider", std::make_shared<Sink>(stream, colours)));
  spdlog::set_pattern("%Y-%m-%dT%T.%e%z %^%l%$ %v");
}

}  // namespace

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

void print(std::FILE* stream, std::string_view text) {
  std::string shown(text);
  if (is_terminal(stream)) std::erase_if(shown, [](char c) { return is_control(c) && c != '\n' && c != '\t'; });
  if (std::fwrite(shown.data(), 1, shown.size(), stream) != shown.size() || std::fflush(stream) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

std::string one_line(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, is_control, ' ');
  return line;
}

void note(std::string_view line) {
  if (log_queue == nullptr) return last_words(line);
  spdlog::info("{}", one_line(line));
  log_queue->drain(kDrainTime);
}

void last_words(std::string_view line) {
  const std::string text = one_line(line) + "\n";
  if (log_queue == nullptr) {
    std::fputs(text.c_str(), stderr);
    return;
  }
  log_queue->push(text);
  log_queue->drain(kDrainTime);
}

void start_log() { log_to(stderr); }

void set_log_level(LogLevel level) {
  using namespace spdlog::level;
  spdlog::set_level(std::array{trace, debug, info, warn, err}.at(static_cast<std::size_t>(level)));
}

void queue_log() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // If stderr is closed, its number will go to some socket. The copy then fails, and the log goes nowhere.
  log_queue = &LogQueue::start(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  std::atexit([] { log_queue->drain(kDrainTime); });
  // The sink flushes after each line, so the queue gets whole lines.
  const auto push = [](void*, const char* text, std::size_t size) {
    log_queue->push({text, size});
    return static_cast<ssize_t>(size);
  };
  log_to(fopencookie(nullptr, "w", {.write = push}));
}

}  // namespace outrider::cli
