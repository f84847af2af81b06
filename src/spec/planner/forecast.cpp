#include "spec/planner/forecast.h"

#include <algorithm>
#include <cmath>

namespace outrider::spec {
namespace {

constexpr int kRowsLookedAhead = 48;  // more than any device pads a step by, so that the search sees past a cost cliff
constexpr int kRoundsAtOneRowCost = 4;
constexpr int kUsualStepRows = 4;     // of a request with a backlog
constexpr float kFewDrafts = 0.004F;  // a bin with fewer drafts a step is passed over
// With its whole discount, a copied token's value is so near a row's cost that a small error would stop all copying.
constexpr float kCopyDiscountTaken = 0.7F;

void add_drafted(DraftPool& pool, const Proposal& proposal) {
  for (const BestPaths::Node& node : proposal.paths.nodes()) {
    if (node.survival >= kLeastSurvival) pool.add(node.survival);
  }
}

void add_predicted(DraftPool& pool, const AcceptanceHistogram& histogram, float parent_survival, float least) {
  for (int bin = AcceptanceHistogram::kBins - 1; bin >= 0; --bin) {
    const float survival = parent_survival * histogram.chance(bin);
    if (survival < least) return;
    if (histogram.drafts(bin) > kFewDrafts) pool.add(survival, histogram.drafts(bin));
  }
}

float marginal_cost(double all, double one, int count) {
  return static_cast<float>(std::max(0.0, all - one) / std::max(1, count - 1));
}

}  // namespace

void Forecast::begin(std::span<DraftState* const> requests, std::span<const double> verify_costs,
                     const StepCost& autoregressive, const StepCost& block) {
  const bool same_size = requests.size() == requests_.size();
  requests_ = requests;
  verify_costs_.set(verify_costs);
  autoregressive_ = autoregressive;
  block_ = block;
  const int count = static_cast<int>(requests.size());
  const double for_all = autoregressive(count);
  step_share_ = static_cast<float>(for_all / count);
  request_cost_ = marginal_cost(for_all, autoregressive(1), count);
  StepCost with_backlogs = autoregressive;
  with_backlogs.rows_each = kUsualStepRows;
  backlog_row_cost_ = marginal_cost(with_backlogs(count), for_all, kUsualStepRows) / static_cast<float>(count);
  if (!same_size) estimate_row_cost();
}

void Forecast::refresh() {
  if (++row_cost_age_ == kRoundsAtOneRowCost) estimate_row_cost();
}

// Predicts how many drafts a round will verify, and takes the slope of the cost curve just below that number.
void Forecast::estimate_row_cost() {
  const int count = static_cast<int>(requests_.size());
  DraftPool pool;
  for (const DraftState* request : requests_) {
    const Proposal* chain = request->find(autoregressive_.drafter);
    const Proposal* block = request->find(block_.drafter);
    if (block != nullptr && (chain == nullptr || request->drafter == block_.drafter)) {
      add_predicted(pool, block->histograms[0], 1, kLeastSurvival);
    } else if (chain == nullptr) {
      add_drafted(pool, request->proposals[best_drafter(*request)]);
    } else {
      const int likely_depth = std::min(request->max_depth, kMaxRows / count);
      float survival = 1;
      for (int depth = 0; depth < likely_depth && survival >= kLeastSurvival; ++depth) {
        add_predicted(pool, chain->histogram_at(depth), survival, kLeastSurvival);
        survival *= chain->histogram_at(depth).mean();
      }
    }
  }
  const DraftPool::Selection likely = pool.select(verify_costs_);
  const int drafts = static_cast<int>(likely.rows);
  const int width = std::max(1, (count + drafts) / 4);
  const int low = std::max(0, drafts - width);
  const int high = std::min(low + width, verify_costs_.most_drafts());
  const double slope = (verify_costs_[high] - verify_costs_[low]) / std::max(1, high - low);
  row_cost_ = std::min(static_cast<float>(slope), likely.last_survival);
  // If no draft is likely to pay, the slope is that of the first row, and those beyond it may be far cheaper.
  least_ = std::max(kLeastSurvival, drafts > 0 ? row_cost_ / 2 : 0);
  row_cost_age_ = 0;
}

int Forecast::best_drafter(const DraftState& request) const {
  const auto merit = [&](const Proposal& p) {
    return std::pair(p.paths.net_gain(row_cost_), -static_cast<int>(p.kind));
  };
  const Proposal* best = request.proposals.data();
  for (const Proposal& other : std::span(request.proposals).subspan(1)) {
    if (other.chain.size > 0 && (best->chain.size == 0 || merit(other) > merit(*best))) best = &other;
  }
  return static_cast<int>(best - request.proposals.data());
}

// A later round could draft the token again, so it is worth what it would cost then: its row, its part of the rounds
// that misses and the depth limit force, and the rows wasted after a miss in a chain of the best length.
float Forecast::value_of_copied_token(float next_chance, float round_share) const {
  const float miss = 1 - next_chance;
  const float restart = std::max(0.0F, round_share - row_cost_);
  const float later =
      row_cost_ + restart * std::max(miss, 1.0F / (kMaxDepth + 1)) + std::sqrt(2 * miss * restart * row_cost_);
  return 1 - kCopyDiscountTaken * (1 - later);
}

// Adds to `gain` that of the steps from this depth on, for as long as each pays the request's `share` of its cost.
float Forecast::with_more_steps(float gain, const Proposal& proposal, int depth, int max_depth, float share) const {
  for (float survival = depth > 0 ? proposal.survival : 1; depth < max_depth; ++depth) {
    const float step_gain = proposal.histogram_at(depth).net_gain(survival, row_cost_) - share;
    if (step_gain <= 0) break;
    gain += step_gain - backlog_cost(proposal, depth);
    survival *= proposal.histogram_at(depth).mean();
  }
  return gain;
}

float Forecast::autoregressive_gain(const DraftState& request) const {
  const Proposal* own = request.find(autoregressive_.drafter);
  if (own == nullptr) return 0;
  return with_more_steps(own->paths.net_gain(row_cost_), *own, own->chain.size, request.max_depth, step_share_);
}

float Forecast::gain_alone(const StepCost& cost) const {
  const int count = static_cast<int>(requests_.size());
  const auto share = static_cast<float>(cost(count) / count);
  float gain = 0;
  for (const DraftState* request : requests_) {
    const Proposal* own = request->find(cost.drafter);
    if (own != nullptr) gain = with_more_steps(gain, *own, 0, own->kind == DrafterKind::Block ? 1 : kMaxDepth, share);
  }
  return gain;
}

// A request verifies one drafter's drafts, so it adds a finished chain, or else the autoregressive one, which may grow.
void Forecast::add_request(int index, Scenario& scenario) {
  const DraftState& request = *requests_[index];
  const Proposal* own = request.find(autoregressive_.drafter);
  const Proposal& best = request.proposals[best_drafter(request)];
  if (&best != own) {
    const float gain = best.paths.net_gain(row_cost_);
    if (own == nullptr || gain > autoregressive_gain(request)) return add_drafted(scenario.pool, best);
    scenario.forgone += gain - own->paths.net_gain(row_cost_);
  }
  add_drafted(scenario.pool, *own);
  if (own->survival > own->paths.cutoff()) projections_.push_back({index, own, own->chain.size, own->survival});
}

// Imagines one more autoregressive step, and gives its cost. It is for the chains that would pay for their place in it,
// or else for the best one; the others leave `projections_`.
std::optional<double> Forecast::project_step(DraftPool& pool) {
  std::erase_if(projections_,
                [&](const Projection& p) { return p.depth >= requests_[p.request]->max_depth || p.survival < least_; });
  if (projections_.empty()) return std::nullopt;
  if (projections_.size() > 1) {
    for (Projection& p : projections_) {
      p.gain = p.proposal->histogram_at(p.depth).net_gain(p.survival, row_cost_) - backlog_cost(*p.proposal, p.depth);
    }
    const Projection best = std::ranges::max(projections_, {}, [](auto& p) { return std::pair(p.gain, p.survival); });
    std::erase_if(projections_, [&](const Projection& p) { return p.gain <= request_cost_; });
    if (projections_.empty()) projections_.push_back(best);
  }
  double cost = autoregressive_(static_cast<int>(projections_.size()));
  for (Projection& p : projections_) {
    cost += backlog_cost(*p.proposal, p.depth);
    const AcceptanceHistogram& histogram = p.proposal->histogram_at(p.depth++);
    add_predicted(pool, histogram, p.survival, least_);
    p.survival *= histogram.mean();
  }
  return cost;
}

// A step is taken if some number of further steps beats stopping. Looking past the next one matters where a row is
// costly but the rows after it are cheap.
double Forecast::choose_for_autoregressive(std::vector<int>& chosen) {
  chosen.clear();
  projections_.clear();
  Scenario scenario;
  for (int i = 0; i < std::ssize(requests_); ++i) add_request(i, scenario);
  if (projections_.empty()) return 0;
  const double stopping = scenario.pool.select(verify_costs_).gain + scenario.forgone;
  double first_cost = 0;
  double later_cost = 0;
  double gain = 0;
  for (std::size_t rows = 0; rows < kRowsLookedAhead; rows += projections_.size()) {
    const std::optional<double> cost = project_step(scenario.pool);
    if (!cost) break;
    (chosen.empty() ? first_cost : later_cost) += *cost;
    if (chosen.empty()) {
      for (const Projection& projection : projections_) chosen.push_back(projection.request);
    }
    gain = std::max(gain, scenario.pool.select(verify_costs_).gain - later_cost - stopping);
    if (gain > first_cost) return gain;
  }
  chosen.clear();
  return gain;
}

// The round's gain if these requests (in rising order) take a block, and the others draft on while that pays.
double Forecast::gain_with_block(std::span<const int> takers) {
  double cost = block_(static_cast<int>(takers.size()));
  projections_.clear();
  Scenario scenario;
  for (int i = 0; i < std::ssize(requests_); ++i) {
    if (std::ranges::binary_search(takers, i)) {
      add_predicted(scenario.pool, requests_[i]->proposals[block_.drafter].histograms[0], 1, least_);
    } else {
      add_request(i, scenario);
    }
  }
  double gain = scenario.pool.select(verify_costs_).gain + scenario.forgone - cost;
  for (std::size_t rows_in_vain = 0; rows_in_vain < kRowsLookedAhead;) {
    const std::optional<double> step_cost = project_step(scenario.pool);
    if (!step_cost) break;
    cost += *step_cost;
    const double further = scenario.pool.select(verify_costs_).gain - cost;
    rows_in_vain = further > gain ? 0 : rows_in_vain + projections_.size();
    gain = std::max(gain, further);
  }
  return gain;
}

// A step's fixed cost is saved only if no request takes it. So three whole plans are compared: no block, a block for
// the requests that gain more from it than from autoregressive steps, and a block for all without a better chain.
void Forecast::choose_for_block(std::vector<int>& chosen) {
  const int count = static_cast<int>(requests_.size());
  const float cost = marginal_cost(block_(count), block_(1), count);
  chosen.clear();
  eligible_.clear();
  for (int i = 0; i < count; ++i) {
    const DraftState& request = *requests_[i];
    const Proposal* block = request.find(block_.drafter);
    if (block == nullptr || request.max_depth == 0) continue;
    const float gain = block->histograms[0].net_gain(1, row_cost_) - cost;
    if (gain < request.proposals[best_drafter(request)].paths.net_gain(row_cost_)) continue;
    eligible_.push_back(i);
    if (gain > autoregressive_gain(request)) chosen.push_back(i);
  }
  if (eligible_.empty()) return;
  const double without = gain_with_block({});
  const double with_all = gain_with_block(eligible_);
  const double with_some = chosen.empty() || chosen == eligible_ ? 0 : gain_with_block(chosen);
  if (without >= std::max(with_all, with_some)) {
    chosen.clear();
  } else if (with_all >= with_some) {
    chosen = eligible_;
  }
}

}  // namespace outrider::spec
