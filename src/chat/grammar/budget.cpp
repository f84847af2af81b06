#include "chat/grammar/budget.h"

#include <fmt/format.h>

#include <condition_variable>
#include <ctime>
#include <mutex>
#include <utility>

namespace outrider::grammar {
namespace {

constexpr int kCallsPerClockReading = 1024;

std::chrono::nanoseconds thread_cpu_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

struct Turns {
  std::mutex mutex;
  std::condition_variable_any freed;
  int taken = 0;
};

Turns& turns() {
  static Turns shared;
  return shared;
}

}  // namespace

Budget::Budget(std::stop_token cancelled, std::chrono::milliseconds cpu_time)
    : cancelled_(std::move(cancelled)), cpu_time_(cpu_time), began_(thread_cpu_time()) {}

Budget::~Budget() {
  if (!has_turn_) return;
  const std::scoped_lock lock(turns().mutex);
  --turns().taken;
  turns().freed.notify_all();
}

void Budget::spend(std::size_t steps) {
  steps_ += static_cast<std::int64_t>(steps);
  if (steps_ > kMaxSteps) {
    throw OverBudget(fmt::format("it takes more than {} million steps to prepare", kMaxSteps / 1'000'000));
  }
  if (bytes_ > kMaxBytes) throw OverBudget(fmt::format("it takes more than {} MiB to prepare", kMaxBytes >> 20U));
  calls_ = (calls_ + 1) % kCallsPerClockReading;
  if (calls_ == 0) used_ = thread_cpu_time() - began_;
  if (used_ > cpu_time_) throw OverBudget(fmt::format("it takes more than {} s to prepare", cpu_time_.count() / 1000));
  const bool is_slow =
      steps_ > kMaxSteps / kQuickShare || bytes_ > kMaxBytes / kQuickShare || used_ > cpu_time_ / kQuickShare;
  if (is_slow && !has_turn_) {
    std::unique_lock lock(turns().mutex);
    has_turn_ = turns().freed.wait(lock, cancelled_, [] { return turns().taken < kSlowTurns; });
    turns().taken += has_turn_ ? 1 : 0;
  }
  if (cancelled_.stop_requested()) throw std::runtime_error("the request was cancelled");
}

void Budget::allocate(std::size_t bytes) {
  bytes_ += bytes;
  spend(bytes / 16);
}

}  // namespace outrider::grammar
