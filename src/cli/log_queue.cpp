#include "cli/log_queue.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <thread>
#include <utility>

namespace outrider::cli {
namespace {

// Gives up on an error, such as a reader that has left or a full disk.
void write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    if (const ssize_t written = write(descriptor, text.data(), text.size()); written >= 0) {
      text.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      pollfd room{.fd = descriptor, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

}  // namespace

LogQueue& LogQueue::start(int descriptor) {
  auto* queue = new LogQueue;
  std::thread([=] { queue->write_to(descriptor); }).detach();
  return *queue;
}

void LogQueue::push(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  if (dropped_lines_ > 0 || queued_.size() + line.size() > kMaxQueuedBytes) {
    ++dropped_lines_;
  } else {
    queued_ += line;
  }
  idle_ = false;
  changed_.notify_all();
}

void LogQueue::drain(std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, patience, [this] { return idle_; });
}

void LogQueue::write_to(int descriptor) {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return !idle_; });
    std::string text = std::exchange(queued_, {});
    if (const std::size_t dropped = std::exchange(dropped_lines_, 0)) {
      text += "lines dropped here, since the log's reader fell behind: " + std::to_string(dropped) + '\n';
    }
    lock.unlock();
    write_all(descriptor, text);
    lock.lock();
    idle_ = queued_.empty() && dropped_lines_ == 0;
    changed_.notify_all();
  }
}

}  // namespace outrider::cli
