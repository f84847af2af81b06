#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace outrider {

// Calls task(i) for each i below `tasks`, on the caller's thread and on others that last for this call. Tasks must not
// throw. Work that only moves bytes gains nothing beyond the usual number of threads.
template <class Task>
void on_load_threads(std::size_t tasks, const Task& task, std::size_t most_threads = 16) {
  static const std::size_t cores = std::thread::hardware_concurrency();
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < tasks; i = next++) task(i);
  };
  std::vector<std::jthread> threads;
  while (threads.size() + 1 < std::min({cores, most_threads, tasks})) threads.emplace_back(work);
  work();
}

}  // namespace outrider
