#include "spec/planner/acceptance.h"

#include <algorithm>
#include <cmath>

namespace outrider::spec {
namespace {

// The plain features are listed in Features. After them comes a linear spline over the drafter's log-odds.
constexpr int kPlainFeatures = 10;
constexpr int kKnots = 7;
constexpr double kFirstKnot = -2;
constexpr double kKnotSpacing = 1.25;
constexpr std::array<double, kPlainFeatures> kPriorWeights{1, 0, 0, 0, 0, 0, 2, -2.5, 0, 0};
constexpr std::array<double, kPlainFeatures> kPriorVariances{0.06, 0.5, 0.15, 0.03, 0.15, 0.03, 1, 1, 0.5, 0.06};
constexpr double kKnotVariance = 0.15;
constexpr double kForgetting = 1e-4;  // each draft adds this share of the prior's variance as process noise
constexpr double kBiasProcessNoise = 0.002;

// Only two neighbouring knots count for any one draft.
struct Features {
  explicit Features(const Evidence& evidence) {
    const double odds = evidence.odds;
    const double later = evidence.later ? 1 : 0;
    const double sampled = evidence.sampled ? 1 : 0;
    const double agreement = std::max(0.0F, evidence.agreement);
    const double dissent = std::max(0.0F, -evidence.agreement);
    const double earliness = evidence.earliness;
    plain = {odds, 1, later, later * odds, sampled, sampled * odds, agreement, dissent, earliness, earliness * odds};
    const double place = std::clamp((odds - kFirstKnot) * (1 / kKnotSpacing), 0.0, kKnots - 1.0);
    const int below = std::min(static_cast<int>(place), kKnots - 2);
    knot = kPlainFeatures + below;
    past_knot = place - below;
  }

  [[nodiscard]] double weigh(std::span<const double> weights) const {
    double even = weights[knot] * (1 - past_knot);
    double odd = weights[knot + 1] * past_knot;
    for (int i = 0; i < kPlainFeatures; i += 2) {
      even += weights[i] * plain[i];
      odd += weights[i + 1] * plain[i + 1];
    }
    return even + odd;
  }

  [[nodiscard]] std::array<double, kPlainFeatures + kKnots> all() const {
    std::array<double, kPlainFeatures + kKnots> values{};
    std::ranges::copy(plain, values.begin());
    values[knot] = 1 - past_knot;
    values[knot + 1] = past_knot;
    return values;
  }

  std::array<double, kPlainFeatures> plain;
  int knot;
  double past_knot;
};

float logistic(double odds) { return 1 / (1 + std::exp(static_cast<float>(-odds))); }

void add_prior_variance(KalmanFilter& filter, double share) {
  for (int i = 0; i < kPlainFeatures + kKnots; ++i) {
    filter.add_noise(i, share * (i < kPlainFeatures ? kPriorVariances[i] : kKnotVariance));
  }
}

// Linearises an outcome into a noisy measurement of the error in the log-odds. The noise has a ceiling, so that the
// filter's variance cannot pile up where the outcome is all but certain.
struct Innovation {
  Innovation(double expected, bool accepted)
      : noise(1 / std::max(expected * (1 - expected), 0.01)), error(((accepted ? 1 : 0) - expected) * noise) {}

  double noise;
  double error;
};

}  // namespace

float log_odds(float confidence) {
  const float kept = std::isnan(confidence) ? 0.5F : std::clamp(confidence, 1e-3F, 0.999F);
  return std::log(kept / (1 - kept));
}

Calibrator::Calibrator() : filter_(kPlainFeatures + kKnots) {
  std::ranges::copy(kPriorWeights, filter_.weights().begin());
  add_prior_variance(filter_, 1);
}

float Calibrator::chance(const Evidence& evidence, const RequestBias& bias) const {
  return logistic(Features(evidence).weigh(filter_.weights()) + bias.value);
}

void Calibrator::learn(const Evidence& evidence, bool accepted, const RequestBias& bias) {
  const Features x(evidence);
  const Innovation innovation(logistic(x.weigh(filter_.weights()) + bias.value), accepted);
  filter_.update(innovation.error, filter_.prepare_update(x.all()) + bias.variance + innovation.noise);
  add_prior_variance(filter_, kForgetting);
}

void RequestBias::learn(float chance, bool accepted) {
  const Innovation innovation(chance, accepted);
  const double gain = variance / (variance + innovation.noise);
  value += gain * innovation.error;
  variance += kBiasProcessNoise - gain * variance;
}

void AcceptanceHistogram::add(std::span<const float> chances, float weight, float memory) {
  constexpr std::array<float, kBins - 1> kEdges{0.08F, 0.17F, 0.28F, 0.4F, 0.55F, 0.75F, 0.92F};
  seen_ = std::min(seen_ + weight, memory);
  const float share = weight / seen_;
  // The floor keeps a bin that is never hit from decaying into slow subnormal numbers.
  for (float& drafts : drafts_) drafts = std::max(drafts * (1 - share), 1e-6F);
  for (const float chance : chances) {
    int bin = 0;
    for (const float edge : kEdges) bin += chance >= edge ? 1 : 0;
    drafts_[bin] += share;
    chances_[bin] += (chance - chances_[bin]) * share / drafts_[bin];
  }
  if (!chances.empty()) mean_ += (chances[0] - mean_) * share;
}

}  // namespace outrider::spec
