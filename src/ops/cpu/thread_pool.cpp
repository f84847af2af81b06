#include "ops/cpu/thread_pool.h"

#include <fmt/core.h>

#include <chrono>
#include <stdexcept>
#include <system_error>

namespace outrider::ops::cpu {
namespace {

// Threads spin through the gaps within a step. After kSpin, a thread offers its core to any other that needs it.
constexpr std::chrono::microseconds kSpin{30};
constexpr std::chrono::microseconds kSpinAndYield{500};

}  // namespace

template <class Condition>
void ThreadPool::Waiting::until(const Condition& condition) {
  if (condition()) return;
  const auto start = std::chrono::steady_clock::now();
  for (auto now = start; now - start < kSpinAndYield; now = std::chrono::steady_clock::now()) {
    if (now - start > kSpin) std::this_thread::yield();
    for (int i = 0; i < 16; ++i) {
      if (condition()) return;
      spin_pause();
    }
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, condition);
  --sleepers_;
}

void ThreadPool::Waiting::wake() {
  if (sleepers_ == 0) return;
  // Taking the lock waits out a thread that has checked its condition but is not yet asleep.
  mutex_.lock();
  mutex_.unlock();
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error(fmt::format("cannot start {} threads: {}", threads, error.what()));
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  for_tasks_.wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int i = 0; i < count; ++i) call(task, i);
    return;
  }
  count_ = count;
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  for_tasks_.wake();
  take_tasks();
  for_end_.until([this] { return unfinished_ == 0; });
}

void ThreadPool::take_tasks() {
  int done = 0;
  for (int left = unclaimed_--; left > 0; left = unclaimed_--, ++done) call_(task_, count_ - left);
  if (done > 0 && unfinished_.fetch_sub(done) == done) for_end_.wake();
}

void ThreadPool::work() {
  while (true) {
    for_tasks_.until([this] { return unclaimed_ > 0 || stopping_; });
    if (stopping_) return;
    take_tasks();
  }
}

}  // namespace outrider::ops::cpu
