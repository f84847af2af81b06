// Decides, each round, who drafts and which drafts are verified. It knows no model and no device: only
// confidences, outcomes and measured seconds.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "spec/planner/cost_model.h"
#include "spec/planner/draft_state.h"
#include "spec/planner/forecast.h"
#include "spec/planner/rater.h"

namespace outrider::spec {

// What the user has settled for every request, as far as it can be had. With either, the planner only learns.
struct Orders {
  std::optional<int> depth;  // alone, it asks for a chain
  std::optional<int> nodes;  // of the likeliest tree; 0 settles only that there are no branches

  [[nodiscard]] bool fixed() const { return depth || nodes > 0; }
};

// A round is: begin(); if block_drafters() names any, fill their block chains and call drafted(); while next_drafters()
// names any, extend their stepwise chains by a token and call drafted(); choose(); start verifying; digest(); judge()
// for each request; verified().
//
// Time is priced in tokens at the recent rate of output, and every choice maximises expected tokens less priced time.
// That maximises the rate in the long run, which the best ratio of each round alone does not.
class Planner {
 public:
  Planner() = default;
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  [[nodiscard]] DraftState open() const;

  // Each instant chain is complete and the others are empty. The span must last until verified().
  void begin(std::span<DraftState* const> draft_states, const Orders& orders = {});
  // Indices into the draft states.
  std::span<const int> block_drafters();
  std::span<const int> next_drafters();
  // Replaces block_drafters() and the first next_drafters(), for a caller that has already started a step for all who
  // can take one. The round must have no fixed orders.
  void step_all();
  // What such a step would have wasted, as a mean over recent rounds.
  [[nodiscard]] double needless_step_seconds() const { return needless_step_seconds_; }
  // No seconds are given for a step that was not typical of its kind.
  void drafted(int rows, std::optional<double> seconds);
  void choose();
  // Does the learning that can wait until the device is busy.
  void digest();
  // Any draft that the new tokens confirm or refute is learned from, whether or not it was verified.
  void judge(DraftState& draft_state, std::span<const TokenId> emitted) { rater_.judge(draft_state, emitted); }
  void verified(int rows, std::optional<double> seconds);

  // For steps timed outside a round.
  CostModel& verify_costs() { return verify_costs_; }
  CostModel& draft_costs() { return draft_costs_; }
  CostModel& block_costs() { return block_costs_; }
  [[nodiscard]] const std::array<Decile, 10>& deciles() const { return rater_.deciles(); }

 private:
  // A probe departs from the best plan, to keep in view the costs and drafts that this plan would never show.
  enum class Probe : std::uint8_t { None, Deeper, Shallower };

  // The gain over plain decoding is the ratio of two moving averages. Rounds with another number of requests count
  // for less, and are forgotten sooner.
  struct Speedup {
    [[nodiscard]] double likeness(int round_requests) const;
    [[nodiscard]] double expected(int round_requests) const;
    void add(int round_requests, double round_tokens, double round_plain_rounds);

    double tokens = 1.5;      // of a request in a round
    double plain_rounds = 1;  // the time of a round, against that of a plain one
    double memory = 2;
    int requests = 1;
  };
  struct Timing {
    CostModel* costs;
    StepShape shape;
    double seconds;
  };
  struct Node {
    float worth;  // in average tokens
    float survival;
    int owner;
  };

  [[nodiscard]] int request_count() const { return static_cast<int>(draft_states_.size()); }
  [[nodiscard]] RunPrice pass_price() const;
  void apply_orders(DraftState& draft_state) const;
  void set_prices();
  template <typename Wanted>
  void enlist(Wanted wanted);
  void add_trials();
  void plan_step();
  void take_in_pass(DraftState& draft_state);
  void take_in_step(DraftState& draft_state);
  void note(const Timing& timing);
  void choose_rows();
  int depart_for_probe(std::span<const double> gains, std::span<const double> costs, int best);

  CostModel verify_costs_{CostModel::Grain::Fine};
  CostModel draft_costs_{CostModel::Grain::Coarse};
  CostModel block_costs_{CostModel::Grain::Coarse};
  Rater rater_;
  Forecast forecast_;
  std::array<Outlook, 2> outlooks_;
  Outlook block_outlook_;
  std::vector<Timing> undigested_;
  Speedup recent_;
  double probe_debt_ = 0;    // seconds lost to probes and not yet earned back
  int probes_ = 0;           // the place in their cycle
  double trial_credit_ = 0;  // seconds that may go to running a drafter that is not expected to pay
  int passes_ = 0;           // counted until the block drafter is known
  int pass_rows_ = 1;        // of a request
  double needless_step_seconds_ = 0;

  // Of the round.
  std::span<DraftState* const> draft_states_;
  Orders orders_;
  Floors floors_;
  std::int64_t context_ = 0;
  double token_rate_ = 0;
  std::array<double, kMaxRows + 1> cost_table_{};
  std::span<const double> row_costs_;  // in tokens, by the number of drafts
  double draft_cost_ = 0;              // of the drafting so far
  double probe_cost_ = 0;
  double probe_seconds_ = 0;  // expected of a deeper probe's verification
  Probe probe_ = Probe::None;
  bool stepped_ = false;
  bool trying_steps_ = false;  // for requests that use the block drafter
  bool extra_steps_ = false;   // those that pay are over, and the rest are a probe or a trial
  int drafting_ = kStepwise;   // the source that `drafters_` were named for
  std::vector<int> drafters_;
  std::vector<Node> nodes_;
};

}  // namespace outrider::spec
