// The statistical models of whether a draft will be accepted.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "spec/planner/kalman_filter.h"

namespace outrider::spec {

float log_odds(float confidence);

// What is known of a draft before it is verified.
struct Evidence {
  float odds = 0;        // log_odds() of the drafter's confidence
  bool later = false;    // it is not the first of its chain, or of its position's runners-up
  bool sampled = false;  // its request is not greedy
  float agreement = 0;   // another drafter's confidence at this position, negated if that names another token
  float earliness = 0;   // 1 at the start of a reply, and falling towards 0
};

// How much better than the calibrator expects one request's drafts do, in log-odds. It is a scalar Kalman filter.
struct RequestBias {
  double value = 0;
  double variance = 0;

  void learn(float chance, bool accepted);
  // An idle drafter's bias decays, since a run of bad luck could otherwise keep it idle for good.
  void decay() { value *= 0.96; }
};

// Turns evidence into a draft's chance: the probability that it is accepted if the drafts before it are. This is a
// logistic regression that is learned online, and that starts out believing the drafter's confidence.
class Calibrator {
 public:
  Calibrator();

  [[nodiscard]] float chance(const Evidence& evidence, const RequestBias& bias) const;
  void learn(const Evidence& evidence, bool accepted, const RequestBias& bias);

 private:
  KalmanFilter filter_;
};

// A moving histogram of the chances that a drafter's recent steps gave, which predicts those of its next step. For a
// block drafter it holds the survivals of a whole tree.
class AcceptanceHistogram {
 public:
  static constexpr int kBins = 8;

  // The first makes all that was seen weigh no more than so many steps. The second does so by degrees.
  void discount(float steps) { seen_ = std::min(seen_, steps); }
  void decay(float steps) { discount(std::max(steps, 0.95F * seen_)); }
  // Adds one step, whose best token comes first. `memory` is the number of steps over which it averages.
  void add(std::span<const float> chances, float weight, float memory);

  // A step puts drafts(bin) drafts in the bin on average. Their mean chance rises from bin to bin.
  [[nodiscard]] float drafts(int bin) const { return drafts_[bin]; }
  [[nodiscard]] float chance(int bin) const { return chances_[bin]; }
  [[nodiscard]] float mean() const { return mean_; }  // the best token's chance
  // The expected tokens of the next step's drafts less the cost of their rows, if only those worth a row are verified.
  [[nodiscard]] float net_gain(float parent_survival, float row_cost) const {
    std::array<float, kBins> gains;
    for (int i = 0; i < kBins; ++i) gains[i] = drafts_[i] * std::max(0.0F, parent_survival * chances_[i] - row_cost);
    return ((gains[0] + gains[4]) + (gains[1] + gains[5])) + ((gains[2] + gains[6]) + (gains[3] + gains[7]));
  }

 private:
  std::array<float, kBins> drafts_{0, 0.1F, 0, 0.15F, 0, 0.2F, 0.25F, 0.3F};
  std::array<float, kBins> chances_{0.05F, 0.13F, 0.22F, 0.36F, 0.47F, 0.63F, 0.85F, 0.96F};
  float mean_ = 0.7F;
  float seen_ = 4;
};

}  // namespace outrider::spec
