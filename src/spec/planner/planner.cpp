#include "spec/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace outrider::spec {
namespace {

using enum DrafterKind;

constexpr double kProbeShare = 0.005;     // of all time
constexpr double kLeastProbeCost = 0.05;  // of a round, which keeps probes apart even when they lose nothing
constexpr double kUnsurprising = 0.06;    // the relative error of a predicted time
// Time is never valued lower. A plan that promises less has usually been chosen for an error in its costs.
constexpr double kLeastSpeedup = 1.08;
constexpr double kRateMemory = 16;     // rounds
constexpr float kRequestMemory = 16;   // steps, in a request's histograms
constexpr float kSharedMemory = 128;   // and in those that new requests start from
constexpr int kTrialSteps = 2;         // a new request takes these autoregressive steps, since it may be unlike others
constexpr double kCatchUpShare = 0.4;  // a step that only catches up costs this share of the smallest drafting step
constexpr int kFirstBlocks = 12;  // a block drafter takes these steps in any case, to learn its cost and calibration
constexpr int kTrialBlocks = 3;   // a new request takes these blocks, as far as the trial budget goes
constexpr double kTrialShare = 0.01;  // of all time, for each block drafter
constexpr float kNoBranches = 2;      // no runner-up reaches this survival

constexpr auto kEveryone = [](const DraftState&, const Proposal&) { return true; };

// How many steps of its own the history of other requests is worth to a request.
float prior_steps(DrafterKind kind) { return kind == Block ? 1 : 4; }

bool has_model_drafts(const DraftState& request) {
  return request.longest_chain(Block) > 0 || request.longest_chain(Autoregressive) > 0;
}

// What is known of a drafter that sits out grows stale. Probes keep an autoregressive one fresh while no other drafts.
void decay_idle(DraftState& request) {
  for (Proposal& idle : request.proposals) {
    if (!idle.available || idle.chain.size > 0 || idle.kind == ModelFree) continue;
    if (idle.kind == Autoregressive && !has_model_drafts(request)) continue;
    for (RequestBias& bias : idle.biases) bias.decay();
    for (AcceptanceHistogram& histogram : idle.histograms) histogram.decay(prior_steps(idle.kind));
  }
}

}  // namespace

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

Planner::Planner(std::span<const DrafterKind> kinds, int max_rows) : max_rows_(max_rows), acceptance_(kinds.size()) {
  for (const DrafterKind kind : kinds) {
    int& best = kind == Block ? block_ : autoregressive_;
    if (kind != ModelFree && best < 0) best = static_cast<int>(drafters_.size());
    drafters_.push_back({.kind = kind});
  }
}

DraftState Planner::open() const {
  DraftState request;
  request.proposals.reserve(drafters_.size());
  for (const DrafterRecord& drafter : drafters_) {
    Proposal& proposal =
        request.proposals.emplace_back(Proposal{.kind = drafter.kind, .histograms = drafter.histograms});
    for (AcceptanceHistogram& histogram : proposal.histograms) histogram.discount(prior_steps(drafter.kind));
    // How well copying works differs far more between requests than how well a model drafts.
    for (RequestBias& bias : proposal.biases) bias.variance = drafter.kind == ModelFree ? 0.5 : 0.1;
  }
  return request;
}

int Planner::available_count(int drafter) const {
  return static_cast<int>(std::ranges::count_if(requests_, [&](auto* r) { return r->find(drafter) != nullptr; }));
}

StepCost Planner::step_cost(int drafter) const {
  if (drafter < 0) return {};
  const DrafterRecord& record = drafters_[drafter];
  return {drafter, &record.costs, token_rate_, record.rows_each, round_.context / request_count()};
}

void Planner::begin(std::span<const RoundRequest> requests, DraftRunner& runner, const DraftShape& shape) {
  // Nothing can be weighed before one verification has been timed.
  if (verify_costs_.empty() && !shape.fixed()) return begin(requests, runner, {.depth = 0});
  round_ = {.runner = &runner, .shape = shape};
  round_.least = {.best = shape.fixed() ? 0 : kLeastSurvival, .runner_up = shape.nodes > 0 ? 0 : kNoBranches};
  if (!shape.fixed() && probe_debt_ <= 0) round_.probe = probes_ % 2 == 0 ? Probe::Deeper : Probe::Shallower;
  const int room = shape.fixed() ? max_rows_ / static_cast<int>(requests.size()) - 1 : kMaxDepth;
  requests_.clear();
  for (const auto& [request, max_drafts, context, always, sampled] : requests) {
    request->context = context;
    request->always = always;
    request->sampled = sampled;
    request->max_nodes = std::min({max_drafts, shape.nodes > 0 ? *shape.nodes : kMaxDepth, room});
    request->max_depth = std::min(request->max_nodes, std::max(shape.depth.value_or(kMaxDepth), always ? 1 : 0));
    request->count = 0;
    for (int drafter = 0; Proposal& proposal : request->proposals) {
      const std::optional<int> backlog = runner.backlog(drafter++, request_count());
      proposal.available = backlog.has_value();
      proposal.backlog = backlog.value_or(0);
      proposal.survival = 1;
      proposal.chain.size = 0;
      proposal.paths.clear(request->max_nodes);
    }
    round_.context += context;
    requests_.push_back(request);
  }
}

void Planner::set_costs() {
  const int requests = request_count();
  int most_rows = 0;
  int least_rows = 0;
  for (const DraftState* request : requests_) {
    most_rows += 1 + request->max_nodes;
    least_rows += request->always ? 2 : 1;
  }
  std::span<double> table = std::span(cost_table_).first(std::min(most_rows, max_rows_) + 1);
  verify_costs_.tabulate({requests, requests, round_.context}, table);
  while (round_.shape.most_seconds && std::ssize(table) > least_rows + 1 && table.back() > *round_.shape.most_seconds)
    table = table.first(table.size() - 1);
  token_rate_ = recent_.expected(requests) * requests / table[requests];
  for (double& cost : table.subspan(requests)) cost *= token_rate_;
  round_.verify_costs = table.subspan(requests);
  forecast_.begin(requests_, round_.verify_costs, step_cost(autoregressive_), step_cost(block_));
  if (!round_.shape.nodes) round_.least.runner_up = forecast_.least_survival();
}

void Planner::draft(std::span<const RoundRequest> requests, DraftRunner& runner, const DraftShape& shape,
                    double hideable_seconds) {
  begin(requests, runner, shape);
  if (round_.shape.fixed()) {
    for (const DrafterKind kind : {ModelFree, Block, Autoregressive}) draft_all(kind);
    return;
  }
  // A first step for all starts unplanned where it usually wastes less time than the planning that it hides.
  const bool early =
      early_waste_ < hideable_seconds && available_count(block_) == 0 && enlist(autoregressive_, kEveryone);
  if (early) runner.start(autoregressive_, chosen_);
  chosen_.clear();
  draft_all(ModelFree);
  set_costs();
  for (int drafter = 0; drafter < std::ssize(drafters_); ++drafter) {
    if (drafters_[drafter].kind == Block && available_count(drafter) > 0) draft_block(drafter);
  }
  if (autoregressive_ >= 0) draft_autoregressive(early);
  for (int drafter = 0; drafter < std::ssize(drafters_); ++drafter) {
    if (drafters_[drafter].kind == Autoregressive) explore_autoregressive(drafter);
  }
}

// Adds to `chosen_` the wanted requests that can take a step of this drafter, and says whether it now has any.
template <typename Wanted>
bool Planner::enlist(int drafter, Wanted wanted) {
  const std::ptrdiff_t before = std::ssize(chosen_);
  for (int i = 0; i < request_count(); ++i) {
    const Proposal* proposal = requests_[i]->find(drafter);
    if (proposal == nullptr || proposal->chain.size >= requests_[i]->max_depth) continue;
    if (wanted(*requests_[i], *proposal) && std::count(chosen_.begin(), chosen_.begin() + before, i) == 0)
      chosen_.push_back(i);
  }
  return !chosen_.empty();
}

// Takes one step for the requests in `chosen_`, and empties that list. It gives the cost model's seconds for the step.
double Planner::run(int drafter, bool started) {
  if (!started) round_.runner->start(drafter, chosen_);
  const auto [rows, seconds] = round_.runner->finish(drafter);
  DrafterRecord& record = drafters_[drafter];
  StepShape shape{rows, static_cast<int>(chosen_.size())};
  for (const int index : chosen_) {
    shape.context += requests_[index]->context;
    record_step(*requests_[index], drafter);
  }
  chosen_.clear();
  if (seconds) observe({&record.costs, shape, *seconds});
  if (record.kind == Block && !round_.shape.fixed()) {
    record.first_steps = std::min(record.first_steps + 1, kFirstBlocks);
    record.rows_each = std::max(record.rows_each, rows / shape.requests);
  }
  return record.costs.seconds(shape);
}

// Rates the drafts that a step has added, and adds them to the histograms that predict the next steps.
void Planner::record_step(DraftState& request, int drafter) {
  Proposal& proposal = request.proposals[drafter];
  const auto remember = [&](int histogram, std::span<const float> chances) {
    proposal.histograms[histogram].add(chances, proposal.survival, kRequestMemory);
    drafters_[drafter].histograms[histogram].add(chances, proposal.survival, kSharedMemory);
  };
  ++proposal.steps;
  if (proposal.kind == Autoregressive) {
    const AcceptanceModel::Chances chances = acceptance_.rate_last(request, drafter, round_.least);
    remember(proposal.chain.size > 1 ? 1 : 0, chances.view());
    proposal.survival *= chances.all[0];
    return;
  }
  acceptance_.rate_chain(request, drafter, round_.least);
  // A block that was cut short says too little about the next.
  if (proposal.kind != Block || request.max_depth < kMaxDepth) return;
  std::array<float, kMaxDepth> survivals{};
  std::ranges::transform(proposal.paths.nodes(), survivals.begin(), &BestPaths::Node::survival);
  remember(0, std::span(survivals).first(proposal.paths.nodes().size()));
}

// Runs the drafters of this kind for every request, whatever that costs.
void Planner::draft_all(DrafterKind kind) {
  // Without a fixed depth, a tree grows deeper while its next draft is likely to win a place in it.
  const auto deepens = [&](const DraftState&, const Proposal& p) {
    return round_.shape.depth || p.survival * p.histogram_at(p.chain.size).mean() > p.paths.cutoff();
  };
  for (int drafter = 0; drafter < std::ssize(drafters_); ++drafter) {
    if (drafters_[drafter].kind != kind) continue;
    if (kind != Autoregressive && enlist(drafter, kEveryone)) run(drafter);
    while (kind == Autoregressive && enlist(drafter, deepens)) run(drafter);
  }
}

// Besides the requests that are expected to gain, others take a block as a trial, which shows what it would give them.
// New requests come first. When the trial budget is full, every request tries the drafter that it is not using.
void Planner::draft_block(int drafter) {
  if (drafter == block_) forecast_.choose_for_block(chosen_);
  DrafterRecord& record = drafters_[drafter];
  double& budget = record.trial_seconds;
  const StepCost cost = step_cost(drafter);
  const double planned = cost(static_cast<int>(chosen_.size()));
  const double full = kTrialBlocks * cost(request_count()) / token_rate_;
  budget = record.first_steps < kFirstBlocks || record.costs.empty() ? full : std::min(budget, full);
  if (budget == full && !chosen_.empty()) round_.tries_autoregressive = true;
  enlist(drafter, [&](const DraftState& request, const Proposal& proposal) {
    const bool must = request.always && drafter == block_ && request.find(autoregressive_) == nullptr;
    return must || budget == full || (budget > 0 && proposal.steps < kTrialBlocks);
  });
  round_.draft_cost += planned;
  budget -= std::max(0.0, cost(static_cast<int>(chosen_.size())) - planned) / token_rate_;
  if (!chosen_.empty()) run(drafter);
}

// Takes steps while they are expected to pay. If the first has `started`, it has done so for all requests.
void Planner::draft_autoregressive(bool started) {
  const int drafter = autoregressive_;
  const double gain = forecast_.choose_for_autoregressive(chosen_);
  StepCost seconds = step_cost(drafter);
  seconds.token_rate = 1;
  const auto chosen_seconds = [&] { return seconds(static_cast<int>(chosen_.size())); };
  const bool steps = enlist(drafter, [](const DraftState& request, const Proposal& proposal) {
    return proposal.steps < kTrialSteps || (request.always && request.longest_chain(Block) == 0);
  });
  if (steps) {
    // A backlog that may fill up in this round would need a step of its own, so it joins this one if that is cheaper.
    const int needed = static_cast<int>(chosen_.size());
    enlist(drafter, [](auto& request, auto& p) { return p.backlog + request.longest_chain(ModelFree) >= kMaxDepth; });
    if (chosen_seconds() - seconds(needed) > kCatchUpShare * seconds(1)) chosen_.resize(needed);
  }
  const double useful = steps ? chosen_seconds() : gain / token_rate_;
  early_waste_ += (std::max(0.0, seconds(available_count(drafter)) - useful) - early_waste_) / kRateMemory;
  if (started) enlist(drafter, kEveryone);
  while (!chosen_.empty()) {
    round_.draft_cost += token_rate_ * run(drafter, std::exchange(started, false));
    forecast_.choose_for_autoregressive(chosen_);
  }
}

// Takes steps that are not expected to pay. It takes two to see what a longer chain would be worth.
void Planner::explore_autoregressive(int drafter) {
  const bool deeper = round_.probe == Probe::Deeper;
  if (drafter != autoregressive_) {
    const auto wanted = [&](const DraftState& request, const Proposal& p) {
      return p.chain.size < 2 && (deeper || p.steps < kTrialSteps || (request.always && !has_model_drafts(request)));
    };
    while (enlist(drafter, wanted)) round_.probe_cost += token_rate_ * run(drafter);
  } else if (round_.tries_autoregressive) {
    const auto wanted = [](auto& request, auto& p) { return p.chain.size < 2 && request.longest_chain(Block) > 0; };
    while (enlist(drafter, wanted)) drafters_[block_].trial_seconds -= run(drafter);
  } else if (deeper && enlist(drafter, kEveryone)) {
    round_.probe_cost += token_rate_ * run(drafter);
  }
}

void Planner::choose() {
  for (DraftState* request : requests_) {
    request->drafter = forecast_.best_drafter(*request);
    if (round_.shape.fixed())
      request->count = static_cast<int>(request->proposals[request->drafter].paths.nodes().size());
    decay_idle(*request);
  }
  if (!round_.shape.fixed()) choose_rows();
}

// Sorts the drafts of all requests by value, and takes the prefix that gains most.
void Planner::choose_rows() {
  nodes_.clear();
  int forced = 0;
  double forced_tokens = 0;
  const auto round_share = static_cast<float>((round_.verify_costs[0] + round_.draft_cost) / request_count());
  for (int i = 0; i < request_count(); ++i) {
    DraftState& request = *requests_[i];
    const Proposal& proposal = request.proposals[request.drafter];
    float token_value = 1;  // it may only fall, so that no draft sorts before its parent
    for (const BestPaths::Node& node : proposal.paths.nodes()) {
      if (request.always && request.count == 0) {
        request.count = 1;
        ++forced;
        forced_tokens += node.survival;
      } else if (node.survival >= kLeastSurvival) {
        if (proposal.kind == ModelFree) {
          const Rating& next = proposal.positions[std::min(node.depth + 1, proposal.chain.size - 1)].candidates[0];
          token_value = std::min(token_value, forecast_.value_of_copied_token(next.chance, round_share));
        }
        nodes_.push_back({node.survival * token_value, node.survival, i});
      }
    }
  }
  std::ranges::sort(nodes_, std::greater(), &Node::value);
  const std::span<const double> costs = round_.verify_costs.subspan(forced);
  const int most = static_cast<int>(std::min(nodes_.size(), costs.size() - 1));
  std::array<double, kMaxRows> gains;  // by the number of nodes taken
  gains[0] = forced_tokens - costs[0];
  int best = 0;
  for (int n = 1; n <= most; ++n) {
    gains[n] = gains[n - 1] + nodes_[n - 1].value - (costs[n] - costs[n - 1]);
    if (gains[n] > gains[best]) best = n;
  }
  double tokens = forced_tokens;
  for (const Node& node : std::span(nodes_).first(best)) tokens += node.survival;
  const double cost = costs[best] + round_.draft_cost;
  recent_.add(request_count(), 1 + tokens / request_count(), cost / round_.verify_costs[0]);

  const int taken = depart_for_probe(std::span(gains).first(most + 1), costs, best);
  probe_debt_ = std::max(0.0, probe_debt_ - kProbeShare * (cost / token_rate_));
  for (DrafterRecord& drafter : drafters_) drafter.trial_seconds += kTrialShare * (cost / token_rate_);
  for (int n = 0; n < taken; ++n) ++requests_[nodes_[n].request]->count;
}

// Gives the number of nodes to take, and adds what that is expected to lose to the probes' debt.
int Planner::depart_for_probe(std::span<const double> gains, std::span<const double> costs, int best) {
  if (round_.probe == Probe::None) return best;
  // A few more rows find the edge of a cost cliff, and many find what lies beyond it.
  const int more = std::max(1, (request_count() + best) / (probes_ % 4 == 0 ? 8 : 4));
  const int taken =
      round_.probe == Probe::Deeper ? std::min(static_cast<int>(gains.size()) - 1, best + more) : best / 2;
  if (taken > best) round_.probe_seconds = costs[taken] / token_rate_;
  if (taken != best || round_.probe_cost > 0) {
    probe_debt_ +=
        std::max(gains[best] - gains[taken] + round_.probe_cost, kLeastProbeCost * costs[best]) / token_rate_;
  }
  probes_ = (probes_ + 1) % 4;
  return taken;
}

// Only a timing that confirms the prediction can wait for learn(): the next plan should not repeat a mistake.
void Planner::observe(const Timing& timing) {
  if (std::abs(timing.costs->seconds(timing.shape) - timing.seconds) < kUnsurprising * timing.seconds) {
    timings_.push_back(timing);
  } else {
    timing.costs->observe(timing.shape, timing.seconds);
  }
}

void Planner::learn() {
  acceptance_.learn();
  for (const Timing& timing : timings_) timing.costs->observe(timing.shape, timing.seconds);
  timings_.clear();
  if (round_.shape.fixed()) return;
  forecast_.refresh();
  const auto merit = [&](int drafter) {
    return std::pair(forecast_.gain_alone(step_cost(drafter)), available_count(drafter));
  };
  for (int drafter = 0; drafter < std::ssize(drafters_); ++drafter) {
    int& best = drafters_[drafter].kind == Block ? block_ : autoregressive_;
    if (drafters_[drafter].kind != ModelFree && drafter != best && merit(drafter) > merit(best)) best = drafter;
  }
}

void Planner::observe_verification(int rows, std::optional<double> seconds) {
  if (!seconds) return;
  observe({&verify_costs_, {rows, request_count(), round_.context}, *seconds});
  // A probe that was cheaper than predicted has found something, so the next comes sooner.
  const double expected = round_.probe_seconds;
  if (*seconds < 0.9 * expected) probe_debt_ = std::max(0.0, probe_debt_ - (expected - *seconds));
}

}  // namespace outrider::spec
