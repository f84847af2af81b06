#include "spec/planner/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace outrider::spec {
namespace {

constexpr int kFixed = 0;
constexpr int kPerRequest = 1;
constexpr int kPerContext = 2;
constexpr int kPerRowContext = 3;
constexpr int kFirstRise = 4;

constexpr double kContextUnit = 32768;
constexpr double kLeastCost = 0.02;    // relative to the first step seen
constexpr double kOutlier = 3;         // standard deviations
constexpr int kSlowStreak = 4;         // so many slow steps in a row are a change, not an interruption
constexpr int kProcessNoiseEvery = 4;  // steps

constexpr double square(double x) { return x * x; }

std::vector<int> knots(CostModel::Grain grain) {
  if (grain == CostModel::Grain::Coarse) return {1, 2, 4, 8, 16, 32, 64, 128, 256, kMaxRows};
  std::vector<int> rows;
  for (int row = 1; row <= kMaxRows; ++row) {
    const int tile = row <= 16 ? 1 : (row <= 64 ? 8 : (row <= 257 ? 32 : 64));
    if (row % tile <= 1) rows.push_back(row);
  }
  return rows;
}

std::array<double, kFirstRise> plain_features(const StepShape& shape) {
  const double context = static_cast<double>(shape.context) / kContextUnit;
  return {1, shape.requests - 1.0, context, context * (shape.rows - shape.requests) / shape.requests};
}

}  // namespace

CostModel::CostModel(Grain grain)
    : knots_(knots(grain)),
      filter_(kFirstRise + static_cast<int>(knots_.size()) - 1),
      features_(filter_.weights().size()),
      direction_(features_.size()),
      noise_(square(0.04)) {
  set_prior();
}

// The prior takes rows to be free, so that large steps get tried. The cost of a row changes smoothly with the
// logarithm of their count, apart from jumps, which are likeliest after a multiple of 4.
void CostModel::set_prior() {
  filter_.weights()[kFixed] = 1;
  filter_.add_noise(kFixed, 1);
  filter_.add_noise(kPerRequest, square(0.05));
  filter_.add_noise(kPerContext, 1);
  filter_.add_noise(kPerRowContext, square(0.3));
  const int rises = static_cast<int>(knots_.size()) - 1;
  const auto add_slope_noise = [&](double centre, double reach, double deviation) {
    for (int i = 0; i < rises; ++i) {
      const double nearness = std::exp(-square((std::log2(knots_[i]) - centre) / reach));
      direction_[kFirstRise + i] = nearness * (knots_[i + 1] - knots_[i]) / std::pow(knots_[i], 0.25);
    }
    filter_.add_noise(direction_, square(deviation));
  };
  add_slope_noise(0, 100, 0.3);
  for (int centre = 0; centre <= 9; ++centre) add_slope_noise(centre, 1.5, 0.06);
  for (int i = 0; i < rises; ++i) {
    filter_.add_noise(kFirstRise + i, knots_[i] % 4 == 0 ? square(0.05) * knots_[i] : square(0.04));
  }
}

void CostModel::set_features(const StepShape& shape) {
  std::ranges::copy(plain_features(shape), features_.begin());
  for (std::size_t i = 0; i + 1 < knots_.size(); ++i) {
    const double share = static_cast<double>(shape.rows - knots_[i]) / (knots_[i + 1] - knots_[i]);
    features_[kFirstRise + i] = std::clamp(share, 0.0, 1.0);
  }
}

// Clock rates and other programs scale all weights, expert routing scales those of rows, and each may wander alone.
void CostModel::add_process_noise(double steps) {
  const std::span<const double> weights = filter_.weights();
  filter_.add_noise(weights, steps * square(0.01));
  std::ranges::copy(weights, direction_.begin());
  std::fill_n(direction_.begin(), kFirstRise, 0.0);
  filter_.add_noise(direction_, steps * square(0.01));
  double height = std::abs(weights[kFixed]);
  if (filter_.variance(kPerRequest) < square(0.02 * height))
    filter_.add_noise(kPerRequest, steps * square(0.0001 * height));
  for (int i = kFirstRise; i < static_cast<int>(weights.size()); ++i) {
    height += weights[i];
    // Row counts that never run would gather so much variance that one measurement could bend the curve there.
    if (filter_.variance(i) > square(0.02 * height)) continue;
    filter_.add_noise(i, steps * (square(0.005 * weights[i]) + square(0.001 * height)));
  }
}

void CostModel::observe(const StepShape& shape, double seconds) {
  if (seconds <= 0) return;
  if (empty()) unit_ = seconds;
  if (++steps_without_noise_ == kProcessNoiseEvery) add_process_noise(std::exchange(steps_without_noise_, 0));
  set_features(shape);
  const double measured = seconds / unit_;
  const double predicted = filter_.predict(features_);
  const double error = measured - predicted;
  const double size = std::max({predicted, std::min(measured, 1.0), kLeastCost});
  const double noise = noise_ * square(size);
  double variance = filter_.prepare_update(features_) + noise;
  const double deviations = error / std::sqrt(variance);
  noise_ = std::max(square(0.005), noise_ * (0.95 + 0.05 * std::min(square(deviations), square(kOutlier))));

  // An interruption can make one step slow, but nothing makes one fast by accident.
  slow_streak_ = deviations > kOutlier ? slow_streak_ + 1 : 0;
  if (deviations < -kOutlier || slow_streak_ >= kSlowStreak) {
    add_process_noise(std::min(square(error / size / 0.01), 2500.0));
    variance = filter_.prepare_update(features_) + noise;
  } else if (deviations > kOutlier) {
    variance *= deviations / kOutlier;
  }
  filter_.update(error, variance);
}

double CostModel::seconds(const StepShape& shape) const {
  const std::span<const double> weights = filter_.weights();
  double cost = filter_.predict(plain_features(shape));
  for (std::size_t i = 0; knots_[i] < std::min(shape.rows, kMaxRows); ++i) {
    const int width = knots_[i + 1] - knots_[i];
    cost += weights[kFirstRise + i] * std::min(shape.rows - knots_[i], width) / width;
  }
  return unit_ * std::max(cost, kLeastCost);
}

void CostModel::tabulate(const StepShape& shape, std::span<double> by_rows) const {
  const std::span<const double> weights = filter_.weights();
  const double attention = weights[kPerRowContext] * plain_features(shape)[kPerContext] / shape.requests;
  double cost = seconds(shape);
  by_rows[shape.rows] = cost;
  std::size_t i = 0;
  for (int rows = shape.rows + 1; rows < static_cast<int>(by_rows.size()); ++rows) {
    while (knots_[i + 1] < rows) ++i;
    cost += unit_ * (attention + weights[kFirstRise + i] / (knots_[i + 1] - knots_[i]));
    by_rows[rows] = std::max(cost, by_rows[rows - 1]);
  }
}

}  // namespace outrider::spec
