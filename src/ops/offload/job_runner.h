// The threads that poll for the CPU expert jobs of cpu_job.h and run them.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "ops/offload/job_worker.h"

namespace outrider::ops {

// Its threads make no CUDA call, so nothing that waits for the GPU can hold them up.
class JobRunner {
 public:
  // CPU jobs name `layers` by their index.
  JobRunner(std::vector<FeedForward> layers, int threads, CpuJob& cpu_job, Sequenced<std::uint32_t>* inputs,
            float* results, ExpertLayout layout = ExpertLayout::Tiles);
  JobRunner(const JobRunner&) = delete;
  JobRunner& operator=(const JobRunner&) = delete;
  ~JobRunner() { stop(); }

  static bool can_run(const FeedForward& layer);

  // The threads poll from the start of a step until its end, and go to sleep soon after that.
  void expect_cpu_jobs(bool expected);

 private:
  enum class State : std::uint8_t { Resting, Watching, Stopping };

  void watch(int index);
  void stop();

  CpuJobBoard board_;
  alignas(128) std::atomic<State> state_ = State::Resting;
  std::vector<std::thread> threads_;
};

}  // namespace outrider::ops
