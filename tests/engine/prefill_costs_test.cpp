#include "engine/prefill_costs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace outrider {
namespace {

struct Machine {
  double fixed_seconds;
  double rows_per_second;
  double doubling_context;

  [[nodiscard]] double seconds(int start, int rows) const {
    return fixed_seconds + rows * (1 + (start + rows / 2.0) / doubling_context) / rows_per_second;
  }
};

ops::Step chunk(int start, int rows) {
  ops::Step step{.kind = ops::StepKind::Prefill};
  step.rows.resize(rows);
  step.sequences.push_back({.row_count = rows, .start = start});
  return step;
}

TEST(PrefillCosts, ChunksFillTheirTimeAtEveryContext) {
  for (const auto& [machine, limit] :
       {std::pair(Machine{0.008, 70'000, 30'000}, 0.04), std::pair(Machine{0.01, 11'000, 150'000}, 0.16),
        std::pair(Machine{0.03, 1'400, 60'000}, 0.25)}) {
    PrefillCosts costs(8000);
    std::minstd_rand random;
    std::normal_distribution noise(1.0, 0.02);
    for (int i = 0; i < 300; ++i) {
      const int start = static_cast<int>(random() % 4 * 30'000);
      const bool is_short = i % 3 == 0;
      const int rows = is_short ? 32 : std::max(32, costs.rows_within(start, limit - costs.fixed_seconds()));
      const double seconds = machine.seconds(start, rows);
      // One step in fifty is interrupted.
      costs.observe(chunk(start, rows), seconds * (i % 50 == 49 ? 5 : noise(random)));
      if (i < 20 || is_short) continue;
      EXPECT_LT(seconds, 1.08 * limit) << "step " << i << " at " << machine.rows_per_second;
      EXPECT_GT(seconds, 0.7 * limit) << "step " << i << " at " << machine.rows_per_second;
    }
  }
}

TEST(PrefillCosts, ShortStepsDoNotMakeRowsSeemFree) {
  const Machine machine{0.2, 50, 40'000};
  PrefillCosts costs(64);
  for (int i = 0; i < 1000; ++i) costs.observe(chunk(0, 4), machine.seconds(0, 4));
  EXPECT_LT(machine.seconds(0, costs.rows_within(0, 2)), 4);
}

}  // namespace
}  // namespace outrider
