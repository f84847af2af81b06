// The threads of the CPU device.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace outrider::ops::cpu {

// A short pause in a loop that polls memory.
inline void spin_pause() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on a core with one thread
#endif
}

// Threads claim tasks one by one, and a job waits for its tasks rather than for the threads. So a thread that the
// system has set aside delays nothing unless it holds a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // counting the caller
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(i) for each i below `count`, and returns when all are done. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); });
  }

 private:
  using Call = void (*)(const void*, int);

  // Where threads wait for a condition: spinning at first, then asleep.
  class Waiting {
   public:
    template <class Condition>
    void until(const Condition& condition);
    void wake();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run(int count, const void* task, Call call);
  void take_tasks();
  void work();
  void stop();

  alignas(64) std::atomic<int> unclaimed_ = 0;
  int count_ = 0;  // like task_ and call_, read only by a thread that holds a task
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) Waiting for_tasks_;
  Waiting for_end_;
  std::vector<std::thread> workers_;
};

}  // namespace outrider::ops::cpu
