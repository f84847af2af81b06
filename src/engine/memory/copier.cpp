#include "engine/memory/copier.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "engine/memory/mirror.h"

namespace outrider {

void Copier::Lane::copy(Direction direction, const Copy& copy) const {
  if (transfers_ == nullptr) {
    std::copy_n(copy.from, copy.bytes, copy.to);
  } else if (direction == Direction::ToHost) {
    transfers_->transfer(buffer(), copy.from, copy.bytes);
    if (copy.to != buffer()) std::copy_n(buffer(), copy.bytes, copy.to);
  } else {
    if (copy.from != buffer()) std::copy_n(copy.from, copy.bytes, buffer());
    transfers_->transfer(copy.to, buffer(), copy.bytes);
  }
}

Copier::Copier(ops::Device& device, std::size_t block_bytes, int threads)
    : transfers_(ops::Transfers::of(device)), mirror_(Mirror::of(device)) {
  lanes_.reserve(threads);
  for (int i = 0; i < threads; ++i) lanes_.emplace_back(device, block_bytes);
  for (const Lane& lane : lanes_)
    threads_.emplace_back([this, &lane](const std::stop_token& stop) { work(lane, stop); });
}

void Copier::submit(Urgency urgency, std::size_t tasks, Task task, Done done) {
  const auto job = std::make_shared<Job>(Job{.task = std::move(task), .done = std::move(done), .tasks = tasks});
  try {
    if (transfers_ != nullptr) job->fence = transfers_->fence();
  } catch (const std::exception& error) {
    job->error = error.what();
  }
  ++submitted_;
  {
    const std::scoped_lock lock(mutex_);
    (tasks > 0 && job->error.empty() ? queues_[static_cast<std::size_t>(urgency)] : ended_).push_back(job);
  }
  work_arrived_.notify_all();
}

void Copier::submit(Urgency urgency, Direction direction, std::vector<Copy> copies, Done done) {
  if (mirror_ != nullptr) {
    const auto wait = [ended = mirror_->start_copies(urgency, direction, copies)](const Lane&, std::size_t) {
      ended();
    };
    return submit(urgency, 1, wait, std::move(done));
  }
  const std::size_t count = copies.size();
  submit(
      urgency, count,
      [direction, copies = std::move(copies)](const Lane& lane, std::size_t i) { lane.copy(direction, copies[i]); },
      std::move(done));
}

void Copier::work(const Lane& lane, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const auto most_urgent = [this] {
    return std::ranges::find_if(queues_, [](const auto& jobs) { return !jobs.empty(); });
  };
  while (work_arrived_.wait(lock, stop, [&] { return most_urgent() != queues_.end(); }) && !stop.stop_requested()) {
    auto* const queue = most_urgent();
    const std::shared_ptr<Job> job = queue->front();
    const std::size_t index = job->begun++;
    if (job->begun == job->tasks) queue->pop_front();
    lock.unlock();
    std::string problem;
    try {
      if (job->fence) job->fence();
      job->task(lane, index);
    } catch (const std::exception& error) {
      problem = error.what();
    }
    lock.lock();
    if (job->error.empty()) job->error = std::move(problem);
    if (++job->ended == job->tasks) {
      ended_.push_back(job);
      job_ended_.notify_one();
    }
  }
}

void Copier::poll() {
  while (busy()) {
    std::shared_ptr<Job> job;
    {
      const std::scoped_lock lock(mutex_);
      if (ended_.empty()) return;
      job = std::move(ended_.front());
      ended_.pop_front();
    }
    ++reported_;
    std::exchange(job->done, {})(job->error);
  }
}

void Copier::wait() {
  if (busy()) {
    std::unique_lock lock(mutex_);
    job_ended_.wait(lock, [this] { return !ended_.empty(); });
  }
  poll();
}

void Copier::stop() {
  for (std::jthread& thread : threads_) thread.request_stop();
  threads_.clear();
  for (auto& queue : queues_) queue.clear();
  ended_.clear();
  reported_ = submitted_;
}

std::vector<Copier::Copy> in_blocks(const Copier::Copy& whole, std::size_t block_bytes) {
  std::vector<Copier::Copy> copies;
  for (std::size_t at = 0; at < whole.bytes; at += block_bytes) {
    copies.push_back({whole.to + at, whole.from + at, std::min(block_bytes, whole.bytes - at)});
  }
  return copies;
}

}  // namespace outrider
