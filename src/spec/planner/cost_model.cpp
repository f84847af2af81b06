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
constexpr double kLeastCost = 0.02;  // in units
constexpr double kSurprise = 3;      // standard deviations
constexpr int kSlowStreak = 4;       // so many slow steps in a row are a change, not an interruption
constexpr int kDriftEvery = 4;       // steps

constexpr double square(double x) { return x * x; }

std::vector<int> knots(CostModel::Grain grain) {
  if (grain == CostModel::Grain::Coarse) return {1, 2, 4, 8, 16, 32, 64, 128, kMaxRows};
  std::vector<int> rows;
  for (int row = 1; row <= kMaxRows; ++row) {
    const int tile = row <= 16 ? 1 : (row <= 64 ? 8 : 32);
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

// Rows are taken to be free until seen otherwise, so that wide steps get tried. Their price changes smoothly with the
// logarithm of their count, apart from jumps, which are likeliest after a multiple of 4.
void CostModel::set_prior() {
  filter_.weights()[kFixed] = 1;
  filter_.loosen(kFixed, 1);
  filter_.loosen(kPerRequest, square(0.05));
  filter_.loosen(kPerContext, 1);
  filter_.loosen(kPerRowContext, square(0.3));
  const int rises = static_cast<int>(knots_.size()) - 1;
  const auto loosen_slope = [&](double centre, double reach, double deviation) {
    for (int i = 0; i < rises; ++i) {
      const double nearness = std::exp(-square((std::log2(knots_[i]) - centre) / reach));
      direction_[kFirstRise + i] = nearness * (knots_[i + 1] - knots_[i]) / std::pow(knots_[i], 0.25);
    }
    filter_.loosen(direction_, square(deviation));
  };
  loosen_slope(0, 100, 0.3);
  for (int centre = 0; centre <= 8; ++centre) loosen_slope(centre, 1.5, 0.06);
  for (int i = 0; i < rises; ++i) {
    filter_.loosen(kFirstRise + i, knots_[i] % 4 == 0 ? square(0.05) * knots_[i] : square(0.04));
  }
}

void CostModel::set_features(const StepShape& shape) {
  std::ranges::copy(plain_features(shape), features_.begin());
  for (std::size_t i = 0; i + 1 < knots_.size(); ++i) {
    const double share = static_cast<double>(shape.rows - knots_[i]) / (knots_[i + 1] - knots_[i]);
    features_[kFirstRise + i] = std::clamp(share, 0.0, 1.0);
  }
}

// Clocks and neighbours change the pace of everything; routing changes the price of rows; any one rise may wander.
void CostModel::drift(double steps) {
  const std::span<const double> weights = filter_.weights();
  filter_.loosen(weights, steps * square(0.01));
  std::ranges::copy(weights, direction_.begin());
  std::fill_n(direction_.begin(), kFirstRise, 0.0);
  filter_.loosen(direction_, steps * square(0.01));
  double height = std::abs(weights[kFixed]);
  if (filter_.doubt(kPerRequest) < square(0.02 * height)) filter_.loosen(kPerRequest, steps * square(0.0001 * height));
  for (int i = kFirstRise; i < static_cast<int>(weights.size()); ++i) {
    height += weights[i];
    // Unbounded, the doubt about rows that are never run would let a single measurement bend the curve at will.
    if (filter_.doubt(i) > square(0.02 * height)) continue;
    filter_.loosen(i, steps * (square(0.005 * weights[i]) + square(0.001 * height)));
  }
}

void CostModel::observe(const StepShape& shape, double seconds) {
  if (seconds <= 0) return;
  if (empty()) unit_ = seconds;
  if (++undrifted_ == kDriftEvery) drift(std::exchange(undrifted_, 0));
  set_features(shape);
  const double measured = seconds / unit_;
  const double predicted = filter_.predict(features_);
  const double error = measured - predicted;
  const double size = std::max({predicted, std::min(measured, 1.0), kLeastCost});
  const double noise = noise_ * square(size);
  double variance = filter_.aim(features_) + noise;
  const double deviations = error / std::sqrt(variance);
  noise_ = std::max(square(0.005), noise_ * (0.95 + 0.05 * std::min(square(deviations), square(kSurprise))));

  // An interruption can make one step slow, but nothing makes one fast by accident.
  slow_streak_ = deviations > kSurprise ? slow_streak_ + 1 : 0;
  if (deviations < -kSurprise || slow_streak_ >= kSlowStreak) {
    drift(std::min(square(error / size / 0.01), 2500.0));
    variance = filter_.aim(features_) + noise;
  } else if (deviations > kSurprise) {
    variance *= deviations / kSurprise;
  }
  filter_.correct(error, variance);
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
