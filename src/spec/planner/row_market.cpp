#include "spec/planner/row_market.h"

#include <algorithm>
#include <ranges>

namespace outrider::spec {

void RowCosts::set(std::span<const double> costs) {
  constexpr double kRounding = 1e-9;
  costs_ = costs;
  bends_.clear();
  for (int n = 1; n < most_drafts(); ++n) {
    if (costs[n + 1] - costs[n] > costs[n] - costs[n - 1] + kRounding) bends_.push_back(n);
  }
  bends_.push_back(most_drafts());
}

// Within a level every row brings the same, so the best place to stop is a bend or the level's end.
RowMarket::Outcome RowMarket::settle(const RowCosts& costs) const {
  Outcome best;
  auto bend = costs.bends().begin();
  double rows = 0;
  double tokens = 0;
  for (const Level& level : std::views::reverse(levels_)) {
    if (level.rows == 0) continue;
    const float survival = level.tokens / level.rows;
    const auto consider = [&](double taken, double cost) {
      const double gain = tokens + survival * (taken - rows) - (cost - costs[0]);
      if (gain > best.gain) best = {gain, taken, survival};
    };
    const double end = rows + level.rows;
    for (; *bend <= end; ++bend) {
      consider(*bend, costs[*bend]);
      if (*bend == costs.most_drafts()) return best;
    }
    const int whole = static_cast<int>(end);
    if (tokens_ - (costs[whole] - costs[0]) <= best.gain) break;
    consider(end, costs[whole] + (end - whole) * (costs[whole + 1] - costs[whole]));
    rows = end;
    tokens += level.tokens;
  }
  return best;
}

}  // namespace outrider::spec
