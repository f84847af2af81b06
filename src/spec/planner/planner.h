// The planner decides, each round, which drafters run for which requests, and which of their drafts are verified. It
// knows no model and no device: only the drafters' kinds, their confidences, the outcomes, and measured seconds.
//
// It converts time to tokens at the recent rate of output, and every choice maximises expected tokens less that cost.
// This maximises the rate in the long run, which taking the best ratio in each round does not.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "spec/planner/acceptance_model.h"
#include "spec/planner/forecast.h"

namespace outrider::spec {

// The shape of draft that the user has set. If it is fixed, every available drafter runs and the planner only learns.
struct DraftShape {
  std::optional<int> depth;  // alone, it asks for a chain
  std::optional<int> nodes;  // of the likeliest tree; 0 only forbids branches
  // Drafts that the planner chooses may not make verification take longer.
  std::optional<double> most_seconds;

  [[nodiscard]] bool fixed() const { return depth || nodes > 0; }
};

struct RoundRequest {
  DraftState* state = nullptr;
  int max_drafts = kMaxDepth;
  int context = 0;       // in tokens
  bool always = false;   // it verifies a draft whether or not that pays
  bool sampled = false;  // it is not greedy
};

// How the planner runs drafters. A drafter is an index into the planner's kinds, and a request one into the round's.
class DraftRunner {
 public:
  struct Measured {
    int rows = 0;
    std::optional<double> seconds;  // none if the step was not typical, or the drafter is model-free
  };

  virtual ~DraftRunner() = default;
  // The rows that the drafter must run to catch up with the request, or nothing if it cannot draft for it.
  [[nodiscard]] virtual std::optional<int> backlog(int drafter, int request) const = 0;
  // Together these take one step, and only model-free drafters run between them. The second extends the drafter's chain
  // in each request's state, up to its max_depth.
  virtual void start(int drafter, std::span<const int> requests) = 0;
  virtual Measured finish(int drafter) = 0;
};

class Planner {
 public:
  // A step has at most `max_rows` rows.
  explicit Planner(std::span<const DrafterKind> kinds, int max_rows = kMaxRows);
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;

  [[nodiscard]] DraftState open() const;

  // A round calls these five in order. `hideable_seconds` is how long planning took before the last round's first step,
  // if a step can run beside the host. The planner may then start that step first.
  void draft(std::span<const RoundRequest> requests, DraftRunner& runner, const DraftShape& shape = {},
             double hideable_seconds = 0);
  // After this, each state's tree() is what to verify.
  void choose();
  // This does the learning that can wait, so it belongs after the start of the verification step.
  void learn();
  // This is for each request. Every draft that its new tokens confirm or refute counts, verified or not.
  void observe_tokens(DraftState& request, std::span<const TokenId> emitted) { acceptance_.observe(request, emitted); }
  void observe_verification(int rows, std::optional<double> seconds);

  // Warm-up gives these their first timings. A drafter without any is timed when it first runs.
  CostModel& verify_costs() { return verify_costs_; }
  CostModel& drafter_costs(int drafter) { return drafters_[drafter].costs; }
  [[nodiscard]] const std::array<Decile, 10>& deciles() const { return acceptance_.deciles(); }

 private:
  // A probe departs from the best plan, to measure the costs and drafts that this plan would never show.
  enum class Probe : std::uint8_t { None, Deeper, Shallower };

  // What is known of a drafter across requests.
  struct DrafterRecord {
    DrafterKind kind;
    CostModel costs{CostModel::Grain::Coarse};
    std::array<AcceptanceHistogram, 2> histograms;  // a new request starts from these
    int rows_each = 1;                              // of a request in one step
    int first_steps = 0;                            // a block drafter's, counted until its cost is known
    double trial_seconds = 0;                       // a block drafter's budget for steps not expected to pay
  };
  // The gain over plain decoding is the ratio of two moving averages. Rounds with another number of requests count
  // for less, and are forgotten sooner.
  struct Speedup {
    [[nodiscard]] double likeness(int round_requests) const {
      return static_cast<double>(std::min(requests, round_requests)) / std::max(requests, round_requests);
    }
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
    float value;  // in tokens
    float survival;
    int request;
  };
  // What lasts for one round. Costs are in tokens.
  struct Round {
    DraftRunner* runner = nullptr;
    DraftShape shape;
    MinSurvival least;
    std::int64_t context = 0;
    std::span<const double> verify_costs;  // by the number of drafts
    double draft_cost = 0;                 // of the planned steps so far
    Probe probe = Probe::None;
    double probe_cost = 0;
    double probe_seconds = 0;           // that a deeper probe's verification is expected to take
    bool tries_autoregressive = false;  // for the requests that took a block
  };

  [[nodiscard]] int request_count() const { return static_cast<int>(requests_.size()); }
  [[nodiscard]] int available_count(int drafter) const;
  [[nodiscard]] StepCost step_cost(int drafter) const;
  void begin(std::span<const RoundRequest> requests, DraftRunner& runner, const DraftShape& shape);
  void set_costs();
  template <typename Wanted>
  bool enlist(int drafter, Wanted wanted);
  double run(int drafter, bool started = false);
  void record_step(DraftState& request, int drafter);
  void draft_all(DrafterKind kind);
  void draft_block(int drafter);
  void draft_autoregressive(bool started);
  void explore_autoregressive(int drafter);
  void choose_rows();
  int depart_for_probe(std::span<const double> gains, std::span<const double> costs, int best);
  void observe(const Timing& timing);

  int max_rows_;
  std::vector<DrafterRecord> drafters_;
  // Every step has a fixed cost, so a round plans with only the best drafter of each kind. The others run as trials.
  int autoregressive_ = -1;
  int block_ = -1;
  CostModel verify_costs_{CostModel::Grain::Fine};
  AcceptanceModel acceptance_;
  Forecast forecast_;
  std::vector<Timing> timings_;  // that wait for learn()
  Speedup recent_;
  double token_rate_ = 0;
  double probe_debt_ = 0;   // seconds lost to probes and not yet made up
  int probes_ = 0;          // the place in their cycle
  double early_waste_ = 0;  // the seconds that an unplanned first step for all would have wasted in recent rounds

  Round round_;
  std::vector<DraftState*> requests_;
  std::vector<int> chosen_;  // the requests of the next step
  std::array<double, kMaxRows + 1> cost_table_{};
  std::vector<Node> nodes_;
};

}  // namespace outrider::spec
