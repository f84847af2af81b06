#pragma once

#include <optional>
#include <span>
#include <vector>

#include "spec/planner/cost_model.h"
#include "spec/planner/draft_state.h"
#include "spec/planner/row_market.h"

namespace outrider::spec {

inline constexpr float kLeastSurvival = 0.02F;  // a draft less likely is not worth a row that only seems free

// What a drafter's run costs in a round, in tokens, by the number of requests in it.
struct RunPrice {
  const CostModel* costs = nullptr;
  double token_rate = 0;
  int rows_each = 1;
  std::int64_t context_each = 0;

  double operator()(int requests) const {
    return requests == 0 ? 0 : token_rate * costs->seconds({rows_each * requests, requests, context_each * requests});
  }
};

// Weighs drafts that are not made yet against what they would cost: who should draft, and with which drafter.
class Forecast {
 public:
  // row_costs[n] is the cost in tokens of verifying n drafts. Both spans must last for the round.
  void begin(std::span<DraftState* const> draft_states, std::span<const double> row_costs, const RunPrice& step,
             const RunPrice& pass);
  // Now and then brings the price of a row up to date, for the next rounds.
  void refresh();
  // A draft below this is too far under the price of a row to be worth the host's time.
  [[nodiscard]] float least_survival() const { return least_; }

  // Each fills `chosen` with indices into the draft states.
  void choose_for_pass(std::vector<int>& chosen);
  // It gives the tokens that the step is expected to bring, whether or not that is worth its cost.
  double choose_for_step(std::vector<int>& chosen);
  // Of the chains that a request has by now, the one that promises most.
  [[nodiscard]] int best_source(const DraftState& draft_state) const;
  // What it saves, in average tokens, to get a token of an instant chain now. `chance` is that of its draft, and
  // `round_share` is a request's part of a round without drafts.
  [[nodiscard]] float worth_of_copied_token(float chance, float round_share) const;

 private:
  // A stepwise chain as it would be after further steps.
  struct Future {
    int index;
    int depth;
    float survival;
    float worth = 0;  // of its next step, less its backlog
  };
  // Of requests that have not given up stepping, and all that the others bid.
  struct Field {
    RowMarket market;
    double forgone = 0;  // the surplus that those who step could have from another chain
  };

  void price_rows();
  [[nodiscard]] float promise_of_steps(const DraftState& draft_state) const;
  void enter(int index, Field& field);
  [[nodiscard]] float backlog_cost(const DraftState& draft_state, int depth) const {
    return depth == 0 ? backlog_price_ * static_cast<float>(draft_state.backlog) : 0;
  }
  std::optional<double> bid_step(RowMarket& market);
  double gain_with_pass(std::span<const int> passing);

  std::span<DraftState* const> draft_states_;
  RowCosts row_costs_;
  RunPrice step_;
  RunPrice pass_;
  float row_price_ = 0;  // about what one more row costs, where the round is likely to end up
  float least_ = kLeastSurvival;
  int price_age_ = 0;        // in rounds
  float step_share_ = 0;     // of one request in a step that all take
  float drafter_price_ = 0;  // of one more request in a step
  float backlog_price_ = 0;  // of one more row
  std::vector<Future> futures_;
  std::vector<int> willing_;
};

}  // namespace outrider::spec
