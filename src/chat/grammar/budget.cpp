#include "chat/grammar/budget.h"

#include <fmt/format.h>

#include <condition_variable>
#include <mutex>

namespace outrider::grammar {
namespace {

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
  if (!has_turn_ && (steps_ > kMaxSteps / kQuickShare || bytes_ > kMaxBytes / kQuickShare)) {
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
