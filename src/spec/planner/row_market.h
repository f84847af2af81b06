#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace outrider::spec {

// The cost in tokens of a step, by the number of its drafts.
class RowCosts {
 public:
  // The span must last for as long as this is used.
  void set(std::span<const double> costs);

  double operator[](int drafts) const { return costs_[drafts]; }
  [[nodiscard]] int most_drafts() const { return static_cast<int>(costs_.size()) - 1; }
  // The counts after which a row is dearer than the one before, and last of all the most.
  [[nodiscard]] std::span<const int> bends() const { return bends_; }

 private:
  std::span<const double> costs_;
  std::vector<int> bends_;
};

// Drafts competing for the rows of a step, grouped by their chance of survival. A draft that is not made yet bids as
// several fractions of a row, one for each chance that it may turn out to have.
class RowMarket {
 public:
  struct Outcome {
    double gain = 0;  // expected tokens less the cost of their rows
    double rows = 0;
    float last_survival = 1;  // of the least draft taken
  };

  void bid(float survival, float rows = 1) {
    Level& level = levels_[std::clamp(static_cast<int>(survival * kLevels), 0, kLevels - 1)];
    level.rows += rows;
    level.tokens += rows * survival;
    tokens_ += rows * survival;
  }
  // Takes the best drafts, as many as gain most.
  [[nodiscard]] Outcome settle(const RowCosts& costs) const;

 private:
  static constexpr int kLevels = 48;
  struct Level {
    float rows = 0;
    float tokens = 0;
  };
  std::array<Level, kLevels> levels_{};
  float tokens_ = 0;
};

}  // namespace outrider::spec
