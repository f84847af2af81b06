// The CPU's side of errand.h.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "ops/cuda/errand_worker.h"

namespace outrider::ops::cuda {

// Its threads make no CUDA call, so nothing that waits for the GPU can hold them up.
class ErrandRunner {
 public:
  // Errands name `layers` by their index.
  ErrandRunner(std::vector<FeedForward> layers, int threads, Errand& errand, Ticketed<std::uint32_t>* inputs,
               float* results);
  ErrandRunner(const ErrandRunner&) = delete;
  ErrandRunner& operator=(const ErrandRunner&) = delete;
  ~ErrandRunner() { stop(); }

  static bool can_run(const FeedForward& layer);

  // It watches for errands from the start of a step until its end, and soon after that it sleeps.
  void expect_errands(bool expected);

 private:
  enum class State : std::uint8_t { Resting, Watching, Stopping };

  void watch(int index);
  void stop();

  ErrandBoard board_;
  alignas(128) std::atomic<State> state_ = State::Resting;
  std::vector<std::thread> threads_;
};

}  // namespace outrider::ops::cuda
