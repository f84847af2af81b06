#include "spec/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace outrider::spec {
namespace {

constexpr double kProbeShare = 0.005;     // of all time
constexpr double kLeastProbeCost = 0.05;  // of a round, which keeps probes apart even when they lose nothing
constexpr double kUnsurprising = 0.06;    // of a step's time
// Time is never priced lower. A plan that promises less has usually been chosen for an error in its costs.
constexpr double kLeastSpeedup = 1.08;
constexpr double kRateMemory = 16;    // rounds
constexpr float kRequestMemory = 16;  // steps
constexpr float kSharedMemory = 128;
constexpr float kPriorSteps = 4;       // what other requests' steps count for with a new one
constexpr int kTrialSteps = 2;         // that a new request takes in any case, since it may be unlike the others
constexpr double kCatchUpShare = 0.4;  // of the smallest step, for one that only catches up

constexpr int kFirstPasses = 12;      // taken in any case, to learn the block drafter's cost and calibration
constexpr int kTrialPasses = 3;       // of a new request, as far as the credit goes
constexpr double kTrialShare = 0.01;  // of all time
constexpr float kNoBranches = 2;      // as a floor

// What is known of the drafter that sat out grows stale.
void age_idle_drafter(DraftState& draft_state) {
  const int idle = draft_state.sources[kBlock].chain.size == 0 ? kBlock : kStepwise;
  if (draft_state.sources[idle].chain.size > 0) return;
  for (Leaning& leaning : draft_state.sources[idle].leanings) leaning.fade();
  if (idle == kBlock) {
    draft_state.block_outlook.age(1);
  } else {
    for (Outlook& outlook : draft_state.outlooks) outlook.age(kPriorSteps);
  }
}

}  // namespace

double Planner::Speedup::likeness(int round_requests) const {
  return static_cast<double>(std::min(requests, round_requests)) / std::max(requests, round_requests);
}

double Planner::Speedup::expected(int round_requests) const {
  return std::max(kLeastSpeedup, std::lerp(1.0, tokens / plain_rounds, likeness(round_requests)));
}

void Planner::Speedup::add(int round_requests, double round_tokens, double round_plain_rounds) {
  const double kept = likeness(round_requests);
  requests = round_requests;
  memory = std::min(memory * kept * kept + 1, kRateMemory);
  tokens += (round_tokens - tokens) / memory;
  plain_rounds += (round_plain_rounds - plain_rounds) / memory;
}

DraftState Planner::open() const {
  DraftState draft_state{.outlooks = outlooks_, .block_outlook = block_outlook_};
  for (Outlook& outlook : draft_state.outlooks) outlook.doubt(kPriorSteps);
  draft_state.block_outlook.doubt(1);
  Rater::open(draft_state);
  return draft_state;
}

void Planner::apply_orders(DraftState& draft_state) const {
  const int least = draft_state.always ? 1 : 0;
  const int room = orders_.fixed() ? kMaxRows / request_count() - 1 : kMaxDepth;
  const int nodes = orders_.nodes > 0 ? *orders_.nodes : kMaxDepth;
  draft_state.node_limit = std::min({draft_state.limit, nodes, room});
  draft_state.limit = std::min(draft_state.node_limit, std::max(orders_.depth.value_or(kMaxDepth), least));
}

void Planner::begin(std::span<DraftState* const> draft_states, const Orders& orders) {
  draft_states_ = draft_states;
  orders_ = verify_costs_.empty() && !orders.fixed() ? Orders{.depth = 0} : orders;
  context_ = 0;
  draft_cost_ = probe_cost_ = probe_seconds_ = 0;
  stepped_ = extra_steps_ = trying_steps_ = false;
  probe_ = orders_.fixed() || probe_debt_ > 0 ? Probe::None : (probes_ % 2 == 0 ? Probe::Deeper : Probe::Shallower);
  floors_ = {.best = orders_.fixed() ? 0 : kLeastSurvival, .runner_up = orders_.nodes > 0 ? 0 : kNoBranches};
  for (DraftState* draft_state : draft_states_) {
    context_ += draft_state->context;
    apply_orders(*draft_state);
    draft_state->survival = 1;
    draft_state->count = 0;
    for (RatedChain& rated : draft_state->sources) rated.ranking.clear(draft_state->node_limit);
    rater_.rate_whole(*draft_state, kInstant, floors_);
  }
  if (orders_.fixed()) return;
  set_prices();
  if (!orders_.nodes) floors_.runner_up = forecast_.least_survival();
}

RunPrice Planner::pass_price() const { return {&block_costs_, token_rate_, pass_rows_, context_ / request_count()}; }

void Planner::set_prices() {
  const int requests = request_count();
  int most_rows = 0;
  for (const DraftState* draft_state : draft_states_) most_rows += 1 + draft_state->node_limit;
  const std::span<double> table = std::span(cost_table_).first(std::min(most_rows, kMaxRows) + 1);
  verify_costs_.tabulate({requests, requests, context_}, table);
  token_rate_ = recent_.expected(requests) * requests / table[requests];
  for (double& cost : table.subspan(requests)) cost *= token_rate_;
  row_costs_ = table.subspan(requests);
  forecast_.begin(draft_states_, row_costs_, {&draft_costs_, token_rate_, 1, context_ / requests}, pass_price());
}

template <typename Wanted>
void Planner::enlist(Wanted wanted) {
  for (int i = 0; i < request_count(); ++i) {
    const DraftState& draft_state = *draft_states_[i];
    const bool able = drafting_ == kBlock ? draft_state.can_block && draft_state.limit > 0
                                          : draft_state.can_step && draft_state.steps() < draft_state.limit;
    if (able && wanted(draft_state) && std::ranges::find(drafters_, i) == drafters_.end()) drafters_.push_back(i);
  }
}

// Running a drafter shows what it would give a request, verified or not. New requests get their passes first; when
// the credit is full, every request tries the drafter that it is not using.
void Planner::add_trials() {
  const RunPrice price = pass_price();
  const double planned = price(static_cast<int>(drafters_.size()));
  const double full = kTrialPasses * price(request_count()) / token_rate_;
  const bool unknown = passes_ < kFirstPasses || block_costs_.empty();
  trial_credit_ = unknown ? full : std::min(trial_credit_, full);
  trying_steps_ = trial_credit_ == full && !drafters_.empty();
  enlist([&](const DraftState& draft_state) {
    if (trial_credit_ == full || (draft_state.always && !draft_state.can_step)) return true;
    return trial_credit_ > 0 && draft_state.passes_taken < kTrialPasses;
  });
  draft_cost_ += planned;
  trial_credit_ -= std::max(0.0, price(static_cast<int>(drafters_.size())) - planned) / token_rate_;
}

std::span<const int> Planner::block_drafters() {
  drafting_ = kBlock;
  drafters_.clear();
  if (orders_.fixed()) {
    enlist([](const DraftState&) { return true; });
  } else if (std::ranges::any_of(draft_states_, &DraftState::can_block)) {
    forecast_.choose_for_pass(drafters_);
    add_trials();
  }
  return drafters_;
}

void Planner::plan_step() {
  const double worth = forecast_.choose_for_step(drafters_);
  if (std::exchange(stepped_, true)) return;
  enlist([](const DraftState& p) {
    return p.steps_taken < kTrialSteps || (p.always && p.sources[kBlock].chain.size == 0);
  });
  const RunPrice seconds{&draft_costs_, 1, 1, context_ / request_count()};
  // A backlog that may fill up in this round would need a step of its own, unless it rides along.
  if (const int chosen = static_cast<int>(drafters_.size()); chosen > 0) {
    enlist([](const DraftState& p) { return p.backlog + p.sources[kInstant].chain.size >= kMaxDepth; });
    if (seconds(static_cast<int>(drafters_.size())) - seconds(chosen) > kCatchUpShare * seconds(1))
      drafters_.resize(chosen);
  }
  const auto able = static_cast<int>(std::ranges::count_if(draft_states_, &DraftState::can_step));
  const double repaid = drafters_.empty() ? worth / token_rate_ : seconds(static_cast<int>(drafters_.size()));
  needless_step_seconds_ += (std::max(0.0, seconds(able) - repaid) - needless_step_seconds_) / kRateMemory;
}

void Planner::step_all() {
  drafting_ = kStepwise;
  drafters_.clear();
  plan_step();
  enlist([](const DraftState&) { return true; });
}

std::span<const int> Planner::next_drafters() {
  drafting_ = kStepwise;
  drafters_.clear();
  if (orders_.fixed()) {
    // Without a depth, a tree grows deeper while its next draft is likely to win a place in it.
    enlist([&](const DraftState& p) {
      return orders_.depth || p.survival * p.outlook_at(p.steps()).mean() > p.sources[kStepwise].ranking.bar();
    });
    return drafters_;
  }
  if (!extra_steps_) plan_step();
  if (!drafters_.empty()) return drafters_;
  if (trying_steps_) {
    // It takes two steps to see what a longer chain would be worth.
    extra_steps_ = true;
    enlist([](const DraftState& p) { return p.steps() < 2 && p.sources[kBlock].chain.size > 0; });
  } else if (probe_ == Probe::Deeper && !extra_steps_) {
    extra_steps_ = true;
    enlist([](const DraftState&) { return true; });
  }
  return drafters_;
}

void Planner::take_in_pass(DraftState& draft_state) {
  rater_.rate_whole(draft_state, kBlock, floors_);
  ++draft_state.passes_taken;
  // A chain that was cut short says too little of the next.
  if (draft_state.limit < kMaxDepth) return;
  const std::span<const Ranking::Node> nodes = draft_state.sources[kBlock].ranking.nodes();
  std::array<float, kMaxDepth> survivals{};
  std::ranges::transform(nodes, survivals.begin(), &Ranking::Node::survival);
  draft_state.block_outlook.add(std::span(survivals).first(nodes.size()), 1, kRequestMemory);
  block_outlook_.add(std::span(survivals).first(nodes.size()), 1, kSharedMemory);
}

void Planner::take_in_step(DraftState& draft_state) {
  const int later = draft_state.steps() > 1 ? 1 : 0;
  const Rater::Chances chances = rater_.rate_step(draft_state, floors_);
  draft_state.outlooks[later].add(chances.view(), draft_state.survival, kRequestMemory);
  outlooks_[later].add(chances.view(), draft_state.survival, kSharedMemory);
  draft_state.survival *= chances.all[0];
  ++draft_state.steps_taken;
}

void Planner::drafted(int rows, std::optional<double> seconds) {
  StepShape shape{rows, static_cast<int>(drafters_.size())};
  for (const int index : drafters_) {
    DraftState& draft_state = *draft_states_[index];
    shape.context += draft_state.context;
    drafting_ == kBlock ? take_in_pass(draft_state) : take_in_step(draft_state);
  }
  if (seconds) note({drafting_ == kBlock ? &block_costs_ : &draft_costs_, shape, *seconds});
  if (orders_.fixed()) return;
  if (drafting_ == kBlock) {
    passes_ = std::min(passes_ + 1, kFirstPasses);
    pass_rows_ = std::max(pass_rows_, rows / shape.requests);
  } else if (extra_steps_ && trying_steps_) {
    trial_credit_ -= draft_costs_.seconds(shape);
  } else {
    (extra_steps_ ? probe_cost_ : draft_cost_) += token_rate_ * draft_costs_.seconds(shape);
  }
}

void Planner::choose() {
  for (DraftState* draft_state : draft_states_) {
    draft_state->source = forecast_.best_source(*draft_state);
    if (orders_.fixed())
      draft_state->count = static_cast<int>(draft_state->sources[draft_state->source].ranking.nodes().size());
    if (draft_state->can_block) age_idle_drafter(*draft_state);
  }
  if (!orders_.fixed()) choose_rows();
}

// Ranks the drafts of all requests by worth, and takes the prefix that gains most.
void Planner::choose_rows() {
  nodes_.clear();
  int forced = 0;
  double forced_tokens = 0;
  const auto round_share = static_cast<float>((row_costs_[0] + draft_cost_) / request_count());
  for (int i = 0; i < request_count(); ++i) {
    DraftState& draft_state = *draft_states_[i];
    const RatedChain& rated = draft_state.sources[draft_state.source];
    float token_worth = 1;  // it may only fall, so that no draft ranks above its parent
    for (const Ranking::Node& node : rated.ranking.nodes()) {
      if (draft_state.always && draft_state.count == 0) {
        draft_state.count = 1;
        ++forced;
        forced_tokens += node.survival;
      } else if (node.survival >= kLeastSurvival) {
        if (draft_state.source == kInstant) {
          const Rating& next = rated.positions[std::min(node.depth + 1, rated.chain.size - 1)].candidates[0];
          token_worth = std::min(token_worth, forecast_.worth_of_copied_token(next.chance, round_share));
        }
        nodes_.push_back({node.survival * token_worth, node.survival, i});
      }
    }
  }
  std::ranges::sort(nodes_, std::greater(), &Node::worth);
  const std::span<const double> costs = row_costs_.subspan(forced);
  const int most = static_cast<int>(std::min(nodes_.size(), costs.size() - 1));
  std::array<double, kMaxRows> gains;  // by the number of nodes taken
  gains[0] = forced_tokens - costs[0];
  int best = 0;
  for (int n = 1; n <= most; ++n) {
    gains[n] = gains[n - 1] + nodes_[n - 1].worth - (costs[n] - costs[n - 1]);
    if (gains[n] > gains[best]) best = n;
  }
  double tokens = forced_tokens;
  for (const Node& node : std::span(nodes_).first(best)) tokens += node.survival;
  recent_.add(request_count(), 1 + tokens / request_count(), (costs[best] + draft_cost_) / row_costs_[0]);

  const int taken = depart_for_probe(std::span(gains).first(most + 1), costs, best);
  const double seconds = (costs[best] + draft_cost_) / token_rate_;
  probe_debt_ = std::max(0.0, probe_debt_ - kProbeShare * seconds);
  trial_credit_ += kTrialShare * seconds;
  for (int n = 0; n < taken; ++n) ++draft_states_[nodes_[n].owner]->count;
}

// Gives the number of nodes to take, and charges for what that is expected to lose.
int Planner::depart_for_probe(std::span<const double> gains, std::span<const double> costs, int best) {
  if (probe_ == Probe::None) return best;
  // Short reaches find the edge of a cliff, and long ones what lies beyond it.
  const int reach = std::max(1, (request_count() + best) / (probes_ % 4 == 0 ? 8 : 4));
  const int taken = probe_ == Probe::Deeper ? std::min(static_cast<int>(gains.size()) - 1, best + reach) : best / 2;
  if (taken > best) probe_seconds_ = costs[taken] / token_rate_;
  if (taken != best || probe_cost_ > 0) {
    probe_debt_ += std::max(gains[best] - gains[taken] + probe_cost_, kLeastProbeCost * costs[best]) / token_rate_;
  }
  probes_ = (probes_ + 1) % 4;
  return taken;
}

// Only a timing that confirms what was expected can wait: the next plan should not repeat a surprise.
void Planner::note(const Timing& timing) {
  if (std::abs(timing.costs->seconds(timing.shape) - timing.seconds) < kUnsurprising * timing.seconds) {
    undigested_.push_back(timing);
  } else {
    timing.costs->observe(timing.shape, timing.seconds);
  }
}

void Planner::digest() {
  rater_.digest();
  for (const Timing& timing : undigested_) timing.costs->observe(timing.shape, timing.seconds);
  undigested_.clear();
  if (!orders_.fixed()) forecast_.refresh();
}

void Planner::verified(int rows, std::optional<double> seconds) {
  if (!seconds) return;
  note({&verify_costs_, {rows, request_count(), context_}, *seconds});
  // A probe that was cheaper than feared has found something, so the next comes sooner.
  if (*seconds < 0.9 * probe_seconds_) probe_debt_ = std::max(0.0, probe_debt_ - (probe_seconds_ - *seconds));
}

}  // namespace outrider::spec
