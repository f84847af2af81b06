// A server's stderr. Its reader may stall or leave, and no thread that serves requests may notice.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>

namespace outrider::cli {

class LogQueue {
 public:
  static constexpr std::size_t kMaxQueuedBytes = 1 << 20;

  // Starts a thread that writes to the descriptor. That thread may block for good, so a queue is never destroyed.
  static LogQueue& start(int descriptor);

  // Never waits for the reader. Past the limit a line is dropped, and the log later says how many were.
  void push(std::string_view line);
  // Waits until all is written, or for so long.
  void drain(std::chrono::milliseconds patience);

 private:
  LogQueue() = default;
  [[noreturn]] void write_to(int descriptor);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string queued_;
  std::size_t dropped_lines_ = 0;
  bool idle_ = true;
};

}  // namespace outrider::cli
