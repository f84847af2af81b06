#pragma once

#include "ops/step.h"
#include "spec/planner/kalman_filter.h"

namespace outrider {

// Learns the time of a prefill step: a fixed part, a part for each row, and one for each key that a row attends to.
// What it is unsure of it takes to be dear, since a step that is too long stalls every stream.
class PrefillCosts {
 public:
  // The first guess should be on the slow side.
  explicit PrefillCosts(double rows_per_second);

  [[nodiscard]] double fixed_seconds() const;
  // What a chunk adds to its step.
  [[nodiscard]] double chunk_seconds(int start, int rows) const;
  // The longest chunk that adds no more than this, up to kMaxPrefillRows.
  [[nodiscard]] int rows_within(int start, double seconds) const;
  void observe(const ops::Step& step, double seconds);

 private:
  [[nodiscard]] double cautious(int weight) const;

  spec::KalmanFilter filter_;
};

}  // namespace outrider
