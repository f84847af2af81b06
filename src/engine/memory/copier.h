#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

#include "ops/device.h"
#include "ops/transfers.h"

namespace outrider {

class Mirror;

// Threads that move blocks to and from the device while the engine's thread runs steps. Each has one block of
// page-locked memory, taken at the start, so the blocks' homes can be ordinary memory or files: locking more later
// would hold up the driver.
class Copier {
 public:
  enum class Urgency : std::uint8_t {
    Stalling,  // running requests may have to wait for it
    Awaited,   // a request in the queue does
    Ahead,     // nothing does yet
  };
  enum class Direction : std::uint8_t { ToHost, ToDevice };
  struct Copy {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;  // a block's at most
  };

  // What one thread works with.
  class Lane {
   public:
    Lane(ops::Device& device, std::size_t block_bytes)
        : transfers_(ops::Transfers::of(device)),
          buffer_(transfers_ != nullptr ? transfers_->allocate_staging(block_bytes) : device.allocate(block_bytes)) {}

    [[nodiscard]] std::byte* buffer() const { return buffer_.get(); }
    // The host's end may be buffer().
    void copy(Direction direction, const Copy& copy) const;

   private:
    ops::Transfers* transfers_;
    ops::Buffer buffer_;
  };
  // Runs on any of the threads, after the work that the device was given before submit(). It may throw.
  using Task = std::function<void(const Lane& lane, std::size_t index)>;
  // Runs in poll() once all tasks of the job have, and is destroyed there. `error` is the first that one threw.
  using Done = std::function<void(const std::string& error)>;

  Copier(ops::Device& device, std::size_t block_bytes, int threads);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier() { stop(); }

  // The engine's thread calls all of these.
  void submit(Urgency urgency, std::size_t tasks, Task task, Done done);
  void submit(Urgency urgency, Direction direction, std::vector<Copy> copies, Done done);
  // Whether a job has yet to be reported.
  [[nodiscard]] bool busy() const { return reported_ < submitted_; }
  [[nodiscard]] std::int64_t reported() const { return reported_; }
  // Reports the jobs that have ended.
  void poll();
  // Likewise, after waiting for one if it is busy.
  void wait();
  // Ends the threads, and forgets every job without a report.
  void stop();

 private:
  struct Job {
    std::function<void()> fence;
    Task task;
    Done done;
    std::size_t tasks = 0;
    std::size_t begun = 0;
    std::size_t ended = 0;
    std::string error;
  };

  void work(const Lane& lane, const std::stop_token& stop);

  ops::Transfers* transfers_;
  Mirror* mirror_;
  std::vector<Lane> lanes_;
  std::int64_t submitted_ = 0;
  std::int64_t reported_ = 0;

  std::mutex mutex_;  // guards the members from here on, and the jobs' counts and errors
  std::condition_variable_any work_arrived_;
  std::condition_variable job_ended_;
  std::array<std::deque<std::shared_ptr<Job>>, 3> queues_;  // by urgency
  std::deque<std::shared_ptr<Job>> ended_;

  std::vector<std::jthread> threads_;
};

// Cuts a range into copies of a block each.
std::vector<Copier::Copy> in_blocks(const Copier::Copy& whole, std::size_t block_bytes);

}  // namespace outrider
