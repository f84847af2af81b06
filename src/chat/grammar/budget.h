// What one request may spend on preparing its grammars. Time is counted in steps and not read from a clock, so that the
// same request always gets the same grammar. The clock only stands behind them, for a schema whose steps are all slow.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <stop_token>

namespace outrider::grammar {

class OverBudget : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Work that turns out not to be quick goes on only in one of a few turns, which the whole process shares. So slow
// schemas wait for each other, their memory has a total, and quick ones wait for nothing.
class Budget {
 public:
  static constexpr std::int64_t kMaxSteps = 100'000'000;  // a step is about 10 ns
  static constexpr std::size_t kMaxBytes = std::size_t{64} << 20U;
  static constexpr std::chrono::milliseconds kMaxCpuTime{10'000};
  static constexpr int kSlowTurns = 2;
  static constexpr int kQuickShare = 16;  // work is quick until it passes this fraction of any limit

  // One thread makes it and uses it.
  explicit Budget(std::stop_token cancelled, std::chrono::milliseconds cpu_time = kMaxCpuTime);
  Budget() : Budget(std::stop_token()) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // Both throw OverBudget, or std::runtime_error once the request is cancelled. Bytes are never given back.
  void spend(std::size_t steps);
  void allocate(std::size_t bytes);

  [[nodiscard]] std::int64_t steps() const { return steps_; }

 private:
  std::stop_token cancelled_;
  std::chrono::milliseconds cpu_time_;
  std::chrono::nanoseconds began_;
  std::chrono::nanoseconds used_{0};  // when the clock was last read
  int calls_ = 0;
  std::int64_t steps_ = 0;
  std::size_t bytes_ = 0;
  bool has_turn_ = false;
};

}  // namespace outrider::grammar
