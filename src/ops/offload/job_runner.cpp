#include "ops/offload/job_runner.h"

#include <fmt/core.h>

#include <chrono>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace outrider::ops {

JobRunner::JobRunner(std::vector<FeedForward> layers, int threads, CpuJob& cpu_job, Sequenced<std::uint32_t>* inputs,
                     float* results, ExpertLayout layout)
    : board_(std::move(layers), threads, cpu_job, inputs, results, layout) {
  try {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this, i] { watch(i); });
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error(fmt::format("cannot start {} threads: {}", threads, error.what()));
  }
}

void JobRunner::stop() {
  state_ = State::Stopping;
  state_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool JobRunner::can_run(const FeedForward& layer) {
  if (layer.gate.shard.whole_rows > 0) return false;  // ranks exchange the hidden values of cut experts
  return cpu_multiplies(layer.gate) && cpu_multiplies(layer.up) && cpu_multiplies(layer.down);
}

void JobRunner::expect_cpu_jobs(bool expected) {
  state_ = expected ? State::Watching : State::Resting;
  if (expected) state_.notify_all();
}

void JobRunner::watch(int index) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kGapBetweenSteps{1};
  constexpr int kLooks = 512;  // before the core is offered to others
  JobWorker worker(board_, index);
  for (auto last_watched = Clock::now(); state_ != State::Stopping;) {
    for (int looks = 0; looks < kLooks; ++looks) {
      if (worker.work()) looks = 0;
    }
    std::this_thread::yield();
    if (state_ == State::Watching) {
      last_watched = Clock::now();
    } else if (Clock::now() - last_watched > kGapBetweenSteps) {
      state_.wait(State::Resting);
    }
  }
}

}  // namespace outrider::ops
