#include "engine/prefill_costs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

namespace outrider {
namespace {

constexpr int kFixed = 0;
constexpr int kPerRow = 1;
constexpr int kPerKey = 2;
constexpr int kWeights = 3;

// These shape the first guess. After about so many tokens, a row's attention costs as much as all the rest of it.
constexpr double kDoublingContext = 40'000;
constexpr double kFixedRows = 64;

constexpr double kMeasurementNoise = 0.05;  // relative to the step's time
constexpr double kProcessNoise = 0.01;      // relative to each weight, in each step
constexpr double kCaution = 0.5;            // standard deviations

constexpr double square(double x) { return x * x; }

double keys_of(int start, int rows) { return rows * (start + rows / 2.0); }

}  // namespace

PrefillCosts::PrefillCosts(double rows_per_second) : filter_(kWeights) {
  const std::array guess{kFixedRows / rows_per_second, 1 / rows_per_second, 1 / (rows_per_second * kDoublingContext)};
  for (int i = 0; i < kWeights; ++i) {
    filter_.weights()[i] = guess[i];
    filter_.add_noise(i, square(guess[i]));
  }
}

double PrefillCosts::cautious(int weight) const {
  return std::max(0.0, filter_.weights()[weight]) + kCaution * std::sqrt(std::max(0.0, filter_.variance(weight)));
}

double PrefillCosts::fixed_seconds() const { return std::max(0.0, filter_.weights()[kFixed]); }

double PrefillCosts::chunk_seconds(int start, int rows) const {
  return cautious(kPerRow) * rows + cautious(kPerKey) * keys_of(start, rows);
}

int PrefillCosts::rows_within(int start, double seconds) const {
  const auto counts = std::views::iota(1, ops::kMaxPrefillRows + 1);
  const auto fits = [&](int rows) { return chunk_seconds(start, rows) <= seconds; };
  return static_cast<int>(std::ranges::partition_point(counts, fits) - counts.begin());
}

void PrefillCosts::observe(const ops::Step& step, double seconds) {
  std::array<double, kWeights> features{1, static_cast<double>(step.rows.size()), 0};
  for (const ops::StepSequence& chunk : step.sequences) features[kPerKey] += keys_of(chunk.start, chunk.row_count);
  const double predicted = filter_.predict(features);
  // A step may be slow for a reason of its own, so one alone only doubles the prediction.
  if (predicted > 0) seconds = std::min(seconds, 2 * predicted);
  for (int i = 0; i < kWeights; ++i) filter_.add_noise(i, square(kProcessNoise * cautious(i)));
  filter_.update(seconds - predicted, filter_.prepare_update(features) + square(kMeasurementNoise * seconds));
}

}  // namespace outrider
