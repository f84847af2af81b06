#pragma once

#include <optional>
#include <span>
#include <vector>

#include "spec/planner/cost_model.h"
#include "spec/planner/draft_pool.h"
#include "spec/planner/draft_state.h"

namespace outrider::spec {

inline constexpr float kLeastSurvival = 0.02F;  // a less likely draft is not verified even where rows seem free

// What one step of a drafter costs in this round, in tokens, by the number of requests in it.
struct StepCost {
  int drafter = -1;  // with none, there is no cost
  const CostModel* model = nullptr;
  double token_rate = 0;
  int rows_each = 1;
  std::int64_t context_each = 0;

  double operator()(int requests) const {
    if (requests == 0 || drafter < 0) return 0;
    return token_rate * model->seconds({rows_each * requests, requests, context_each * requests});
  }
};

// Decides which requests take a drafter's next step, by weighing the drafts that the acceptance histograms predict
// against their cost. It considers one autoregressive and one block drafter. All gains and costs are in tokens.
class Forecast {
 public:
  // verify_costs[n] is the cost of verifying n drafts. Both spans must last for the round.
  void begin(std::span<DraftState* const> requests, std::span<const double> verify_costs,
             const StepCost& autoregressive, const StepCost& block);
  // Every few calls, this estimates the marginal cost of a row afresh, for the next rounds.
  void refresh();
  // A draft below this survival is too far from paying for its row to be worth the host's time.
  [[nodiscard]] float least_survival() const { return least_; }

  // Both fill `chosen` with indices of requests. The second gives the step's gain before its own cost.
  void choose_for_block(std::vector<int>& chosen);
  double choose_for_autoregressive(std::vector<int>& chosen);
  // The drafter whose drafts so far gain the request most.
  [[nodiscard]] int best_drafter(const DraftState& request) const;
  // What the batch would gain in a round like this one from that drafter alone.
  [[nodiscard]] float gain_alone(const StepCost& cost) const;
  // The value of a model-free drafter's token, where any other has 1. `next_chance` is that of the draft after it,
  // and `round_share` is one request's part of the cost of a round without drafts.
  [[nodiscard]] float value_of_copied_token(float next_chance, float round_share) const;

 private:
  // An autoregressive chain as it would be after further steps.
  struct Projection {
    int request;
    const Proposal* proposal;
    int depth;
    float survival;
    float gain = 0;  // from its next step, less the cost of its backlog
  };
  // The drafts of an imagined round.
  struct Scenario {
    DraftPool pool;
    double forgone = 0;  // what the requests that draft on could gain from another drafter's chain instead
  };

  void estimate_row_cost();
  [[nodiscard]] float with_more_steps(float gain, const Proposal& proposal, int depth, int max_depth,
                                      float share) const;
  [[nodiscard]] float autoregressive_gain(const DraftState& request) const;
  void add_request(int index, Scenario& scenario);
  [[nodiscard]] float backlog_cost(const Proposal& proposal, int depth) const {
    return depth == 0 ? backlog_row_cost_ * static_cast<float>(proposal.backlog) : 0;
  }
  std::optional<double> project_step(DraftPool& pool);
  double gain_with_block(std::span<const int> takers);

  std::span<DraftState* const> requests_;
  VerifyCosts verify_costs_;
  StepCost autoregressive_;
  StepCost block_;
  float row_cost_ = 0;  // of one more verified draft, near the size that the step is likely to have
  float least_ = kLeastSurvival;
  int row_cost_age_ = 0;  // in rounds
  // These are costs within an autoregressive step.
  float step_share_ = 0;        // of each request, if all take the step
  float request_cost_ = 0;      // of one more request
  float backlog_row_cost_ = 0;  // of one more row
  std::vector<Projection> projections_;
  std::vector<int> eligible_;
};

}  // namespace outrider::spec
