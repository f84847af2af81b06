#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "spec/planner/kalman_filter.h"

namespace outrider::spec {

inline constexpr int kMaxRows = 512;  // in one step

struct StepShape {
  int rows = 0;
  int requests = 0;
  std::int64_t context = 0;  // tokens, of all its requests together
};

// Learns how long a step takes, as a piecewise linear curve over its rows plus terms for its requests and context.
class CostModel {
 public:
  // A fine curve can jump after any row up to 16, and after whole tiles of rows beyond. A coarse one is quicker.
  enum class Grain : std::uint8_t { Fine, Coarse };

  explicit CostModel(Grain grain);

  [[nodiscard]] bool empty() const { return unit_ == 0; }
  void observe(const StepShape& shape, double seconds);
  [[nodiscard]] double seconds(const StepShape& shape) const;
  // Sets by_rows[r] to the seconds of a step of r rows, from shape.rows on. The values never fall as r rises.
  void tabulate(const StepShape& shape, std::span<double> by_rows) const;

 private:
  void set_prior();
  void set_features(const StepShape& shape);
  void add_process_noise(double steps);

  std::vector<int> knots_;  // row counts; a weight is the rise from one to the next
  KalmanFilter filter_;
  std::vector<double> features_;
  std::vector<double> direction_;
  double unit_ = 0;  // the seconds of the first step seen, in which the weights are counted
  double noise_;     // the variance of a measurement, relative to its square
  int slow_streak_ = 0;
  int steps_without_noise_ = 0;
};

}  // namespace outrider::spec
