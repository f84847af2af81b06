#pragma once

#include <algorithm>
#include <array>
#include <ranges>
#include <span>
#include <vector>

namespace outrider::spec {

// The cost of the verification step, in tokens, by the number of drafts in it.
class VerifyCosts {
 public:
  // The span must last for as long as this is used.
  void set(std::span<const double> costs) {
    constexpr double kRounding = 1e-9;
    costs_ = costs;
    bends_.clear();
    for (int n = 1; n < most_drafts(); ++n) {
      if (costs[n + 1] - costs[n] > costs[n] - costs[n - 1] + kRounding) bends_.push_back(n);
    }
    bends_.push_back(most_drafts());
  }

  double operator[](int drafts) const { return costs_[drafts]; }
  [[nodiscard]] int most_drafts() const { return static_cast<int>(costs_.size()) - 1; }
  // The counts after which a row costs more than the one before. The list ends with most_drafts().
  [[nodiscard]] std::span<const int> bends() const { return bends_; }

 private:
  std::span<const double> costs_;
  std::vector<int> bends_;
};

// A histogram, by survival, of the drafts of all requests. It estimates what verifying the best of them would gain. A
// draft that is not made yet enters as fractions of a row, one for each survival that it may turn out to have.
class DraftPool {
 public:
  struct Selection {
    double gain = 0;  // expected tokens less the cost of their rows
    double rows = 0;
    float last_survival = 1;  // that of the least likely draft taken
  };

  void add(float survival, float rows = 1) {
    Bin& bin = bins_[std::clamp(static_cast<int>(survival * kBins), 0, kBins - 1)];
    bin.rows += rows;
    bin.tokens += rows * survival;
    tokens_ += rows * survival;
  }
  // Takes the likeliest drafts, as many as gain most. A bin's drafts are alike, so it stops at a bend or a bin's end.
  [[nodiscard]] Selection select(const VerifyCosts& costs) const {
    Selection best;
    auto bend = costs.bends().begin();
    double rows = 0;
    double tokens = 0;
    for (const Bin& bin : std::views::reverse(bins_)) {
      if (bin.rows == 0) continue;
      const float survival = bin.tokens / bin.rows;
      const auto consider = [&](double taken, double cost) {
        const double gain = tokens + survival * (taken - rows) - (cost - costs[0]);
        if (gain > best.gain) best = {gain, taken, survival};
      };
      const double end = rows + bin.rows;
      for (; *bend <= end; ++bend) {
        consider(*bend, costs[*bend]);
        if (*bend == costs.most_drafts()) return best;
      }
      const int whole = static_cast<int>(end);
      if (tokens_ - (costs[whole] - costs[0]) <= best.gain) break;
      consider(end, costs[whole] + (end - whole) * (costs[whole + 1] - costs[whole]));
      rows = end;
      tokens += bin.tokens;
    }
    return best;
  }

 private:
  static constexpr int kBins = 48;
  struct Bin {
    float rows = 0;
    float tokens = 0;
  };
  std::array<Bin, kBins> bins_{};
  float tokens_ = 0;
};

}  // namespace outrider::spec
