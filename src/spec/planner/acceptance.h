// What the planner believes about drafts being accepted.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "spec/planner/linear_filter.h"

namespace outrider::spec {

float log_odds(float confidence);

// What is known of a draft before it is verified.
struct Evidence {
  float odds = 0;        // log_odds() of the drafter's confidence
  bool later = false;    // not the first of its chain, or of its position's runners-up
  bool sampled = false;  // its request is not greedy
  float rival = 0;       // the other drafter's confidence at this place; negative if it names another token
  float youth = 0;       // of the reply: 1 at its start, and falling towards 0
};

// How far one request's drafts do better than the calibrator expects, in log-odds.
struct Leaning {
  double shift = 0;
  double variance = 0;

  void learn(float chance, bool accepted);
  // For a round without drafts. Otherwise a run of bad luck could keep a drafter out, and so never be put right.
  void fade() { shift *= 0.96; }
};

// Turns one drafter's evidence into the chance of acceptance, given that the drafts before it were accepted:
// a logistic regression learned online, which starts out believing the drafter.
class Calibrator {
 public:
  Calibrator();

  [[nodiscard]] float chance(const Evidence& evidence, const Leaning& leaning) const;
  void learn(const Evidence& evidence, bool accepted, const Leaning& leaning);

 private:
  LinearFilter filter_;
};

// The chances that the drafts of a step not yet taken will have, from recent steps. Those of a block are survivals.
class Outlook {
 public:
  static constexpr int kBins = 8;

  // Lets later steps outweigh all so far, as if these were only `steps`.
  void doubt(float steps) { seen_ = std::min(seen_, steps); }
  // Does so by degrees, for a round without a step.
  void age(float steps) { doubt(std::max(steps, 0.95F * seen_)); }
  // The best token comes first. `memory` is the number of steps over which it averages.
  void add(std::span<const float> chances, float weight, float memory);

  // How many drafts of a step fall in the bin, and their mean chance, which rises from bin to bin.
  [[nodiscard]] float drafts(int bin) const { return drafts_[bin]; }
  [[nodiscard]] float chance(int bin) const { return chances_[bin]; }
  [[nodiscard]] float mean() const { return mean_; }  // of the best token
  // The expected surplus of drafts that are verified only if their survival is above the price.
  [[nodiscard]] float surplus(float survival_before, float price) const {
    std::array<float, kBins> gains;
    for (int i = 0; i < kBins; ++i) gains[i] = drafts_[i] * std::max(0.0F, survival_before * chances_[i] - price);
    return ((gains[0] + gains[4]) + (gains[1] + gains[5])) + ((gains[2] + gains[6]) + (gains[3] + gains[7]));
  }

 private:
  std::array<float, kBins> drafts_{0, 0.1F, 0, 0.15F, 0, 0.2F, 0.25F, 0.3F};
  std::array<float, kBins> chances_{0.05F, 0.13F, 0.22F, 0.36F, 0.47F, 0.63F, 0.85F, 0.96F};
  float mean_ = 0.7F;
  float seen_ = 4;
};

}  // namespace outrider::spec
