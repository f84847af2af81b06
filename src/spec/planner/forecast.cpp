#include "spec/planner/forecast.h"

#include <algorithm>
#include <cmath>

namespace outrider::spec {
namespace {

constexpr int kRowsLookedAhead = 48;  // more than a tile of any device
constexpr int kRoundsAtOnePrice = 4;
constexpr int kUsualStepRows = 4;     // of a request with a backlog
constexpr float kFewDrafts = 0.004F;  // of a step
// Taken in full, a copied token's worth is so near a row's price that a small error in the price stops all copying.
constexpr float kCopyDiscountTaken = 0.7F;

void bid_made(RowMarket& market, const RatedChain& rated) {
  for (const Ranking::Node& node : rated.ranking.nodes()) {
    if (node.survival >= kLeastSurvival) market.bid(node.survival);
  }
}

void bid_unmade(RowMarket& market, const Outlook& outlook, float survival_before, float least) {
  for (int bin = Outlook::kBins - 1; bin >= 0; --bin) {
    const float survival = survival_before * outlook.chance(bin);
    if (survival < least) return;
    if (outlook.drafts(bin) > kFewDrafts) market.bid(survival, outlook.drafts(bin));
  }
}

float price_of_one_more(double all, double one, int count) {
  return static_cast<float>(std::max(0.0, all - one) / std::max(1, count - 1));
}

}  // namespace

void Forecast::begin(std::span<DraftState* const> draft_states, std::span<const double> row_costs, const RunPrice& step,
                     const RunPrice& pass) {
  const bool alike = draft_states.size() == draft_states_.size();
  draft_states_ = draft_states;
  row_costs_.set(row_costs);
  step_ = step;
  pass_ = pass;
  const int requests = static_cast<int>(draft_states.size());
  const double step_of_all = step(requests);
  step_share_ = static_cast<float>(step_of_all / requests);
  drafter_price_ = price_of_one_more(step_of_all, step(1), requests);
  RunPrice wider = step;
  wider.rows_each = kUsualStepRows;
  backlog_price_ = price_of_one_more(wider(requests), step_of_all, kUsualStepRows) / static_cast<float>(requests);
  if (!alike) price_rows();
}

void Forecast::refresh() {
  if (++price_age_ == kRoundsAtOnePrice) price_rows();
}

// By the slope of the cost up to where the round is likely to end up.
void Forecast::price_rows() {
  const int requests = static_cast<int>(draft_states_.size());
  const int likely_depth = 2 * kMaxRows / requests;
  RowMarket market;
  for (const DraftState* draft_state : draft_states_) {
    if (draft_state->can_block && (!draft_state->can_step || draft_state->source == kBlock)) {
      bid_unmade(market, draft_state->block_outlook, 1, kLeastSurvival);
    } else if (!draft_state->can_step) {
      bid_made(market, draft_state->sources[kInstant]);
    } else {
      float survival = 1;
      for (int depth = 0; depth < std::min(draft_state->limit, likely_depth) && survival >= kLeastSurvival; ++depth) {
        bid_unmade(market, draft_state->outlook_at(depth), survival, kLeastSurvival);
        survival *= draft_state->outlook_at(depth).mean();
      }
    }
  }
  const RowMarket::Outcome likely = market.settle(row_costs_);
  const int drafts = static_cast<int>(likely.rows);
  const int reach = std::max(1, (requests + drafts) / 4);
  const int low = std::max(0, drafts - reach);
  const int high = std::min(low + reach, row_costs_.most_drafts());
  const double slope = (row_costs_[high] - row_costs_[low]) / std::max(1, high - low);
  row_price_ = std::min(static_cast<float>(slope), likely.last_survival);
  // If no draft is likely to pay, the price is that of the first row, and those beyond it may be far cheaper.
  least_ = std::max(kLeastSurvival, drafts > 0 ? row_price_ / 2 : 0);
  price_age_ = 0;
}

int Forecast::best_source(const DraftState& draft_state) const {
  int best = kStepwise;
  for (const int source : {kBlock, kInstant}) {
    const RatedChain& rated = draft_state.sources[source];
    const RatedChain& leader = draft_state.sources[best];
    if (rated.chain.size == 0) continue;
    if (leader.chain.size == 0 || rated.ranking.surplus(row_price_) > leader.ranking.surplus(row_price_)) best = source;
  }
  return best;
}

// A later round could draft the token again, so it is worth what it would cost then: its row, its part of the rounds
// that misses and the depth limit force, and the rows wasted after a miss in a chain of the best length.
float Forecast::worth_of_copied_token(float chance, float round_share) const {
  const float miss = 1 - chance;
  const float restart = std::max(0.0F, round_share - row_price_);
  const float later =
      row_price_ + restart * std::max(miss, 1.0F / (kMaxDepth + 1)) + std::sqrt(2 * miss * restart * row_price_);
  return 1 - kCopyDiscountTaken * (1 - later);
}

// The surplus of the stepwise chain, counting the steps that could still be taken.
float Forecast::promise_of_steps(const DraftState& draft_state) const {
  float promise = draft_state.sources[kStepwise].ranking.surplus(row_price_);
  float survival = draft_state.can_step ? draft_state.survival : 0;
  for (int depth = draft_state.steps(); depth < draft_state.limit; ++depth) {
    const float gain = draft_state.outlook_at(depth).surplus(survival, row_price_) - step_share_;
    if (gain <= 0) break;
    promise += gain - backlog_cost(draft_state, depth);
    survival *= draft_state.outlook_at(depth).mean();
  }
  return promise;
}

// A request verifies from one source, so it bids either a finished chain or its stepwise one and that one's future.
void Forecast::enter(int index, Field& field) {
  const DraftState& draft_state = *draft_states_[index];
  const RatedChain& stepwise = draft_state.sources[kStepwise];
  const RatedChain& best = draft_state.sources[best_source(draft_state)];
  if (&best != &stepwise) {
    const float surplus = best.ranking.surplus(row_price_);
    if (!draft_state.can_step || surplus > promise_of_steps(draft_state)) return bid_made(field.market, best);
    field.forgone += surplus - stepwise.ranking.surplus(row_price_);
  }
  bid_made(field.market, stepwise);
  if (draft_state.can_step && draft_state.survival > stepwise.ranking.bar()) {
    futures_.push_back({index, draft_state.steps(), draft_state.survival});
  }
}

// Imagines one more step for the futures that would earn their place in it, or else for the best of them, and gives
// its cost.
std::optional<double> Forecast::bid_step(RowMarket& market) {
  std::erase_if(futures_, [&](const Future& future) {
    return future.depth >= draft_states_[future.index]->limit || future.survival < least_;
  });
  if (futures_.empty()) return std::nullopt;
  if (futures_.size() > 1) {
    for (Future& future : futures_) {
      const DraftState& draft_state = *draft_states_[future.index];
      future.worth = draft_state.outlook_at(future.depth).surplus(future.survival, row_price_) -
                     backlog_cost(draft_state, future.depth);
    }
    const Future best = std::ranges::max(futures_, {}, [](const Future& f) { return std::pair(f.worth, f.survival); });
    std::erase_if(futures_, [&](const Future& future) { return future.worth <= drafter_price_; });
    if (futures_.empty()) futures_.push_back(best);
  }
  double cost = step_(static_cast<int>(futures_.size()));
  for (Future& future : futures_) {
    cost += backlog_cost(*draft_states_[future.index], future.depth);
    const Outlook& outlook = draft_states_[future.index]->outlook_at(future.depth++);
    bid_unmade(market, outlook, future.survival, least_);
    future.survival *= outlook.mean();
  }
  return cost;
}

// A step is taken if some number of further steps beats stopping. Looking past the next one matters where a row is
// dear but the rows after it are cheap.
double Forecast::choose_for_step(std::vector<int>& chosen) {
  chosen.clear();
  futures_.clear();
  Field field;
  for (int i = 0; i < std::ssize(draft_states_); ++i) enter(i, field);
  if (futures_.empty()) return 0;
  const double stopping = field.market.settle(row_costs_).gain + field.forgone;
  double first_cost = 0;
  double later_cost = 0;
  double worth = 0;
  for (std::size_t rows = 0; rows < kRowsLookedAhead; rows += futures_.size()) {
    const std::optional<double> step = bid_step(field.market);
    if (!step) break;
    (chosen.empty() ? first_cost : later_cost) += *step;
    if (chosen.empty()) {
      for (const Future& future : futures_) chosen.push_back(future.index);
    }
    worth = std::max(worth, field.market.settle(row_costs_).gain - later_cost - stopping);
    if (worth > first_cost) return worth;
  }
  chosen.clear();
  return worth;
}

// Of the whole round, if these requests (in rising order) take a pass and the others step for as long as that pays.
double Forecast::gain_with_pass(std::span<const int> passing) {
  double cost = pass_(static_cast<int>(passing.size()));
  futures_.clear();
  Field field;
  for (int i = 0; i < std::ssize(draft_states_); ++i) {
    if (std::ranges::binary_search(passing, i)) {
      bid_unmade(field.market, draft_states_[i]->block_outlook, 1, least_);
    } else {
      enter(i, field);
    }
  }
  double gain = field.market.settle(row_costs_).gain + field.forgone - cost;
  for (std::size_t in_vain = 0; in_vain < kRowsLookedAhead;) {
    const std::optional<double> step = bid_step(field.market);
    if (!step) break;
    cost += *step;
    const double further = field.market.settle(row_costs_).gain - cost;
    in_vain = further > gain ? 0 : in_vain + futures_.size();
    gain = std::max(gain, further);
  }
  return gain;
}

// Both drafters have a fixed cost, which is saved only if nobody runs them. So three plans are weighed as wholes: no
// pass, a pass for those to whom it promises more than steps, and a pass for all who have nothing better in hand.
void Forecast::choose_for_pass(std::vector<int>& chosen) {
  const int requests = static_cast<int>(draft_states_.size());
  const float price = price_of_one_more(pass_(requests), pass_(1), requests);
  chosen.clear();
  willing_.clear();
  for (int i = 0; i < requests; ++i) {
    const DraftState& draft_state = *draft_states_[i];
    if (!draft_state.can_block || draft_state.limit == 0) continue;
    const float promise = draft_state.block_outlook.surplus(1, row_price_) - price;
    if (promise < draft_state.sources[kInstant].ranking.surplus(row_price_)) continue;
    willing_.push_back(i);
    if (promise > promise_of_steps(draft_state)) chosen.push_back(i);
  }
  if (willing_.empty()) return;
  const double without = gain_with_pass({});
  const double with_all = gain_with_pass(willing_);
  const double with_some = chosen.empty() || chosen == willing_ ? 0 : gain_with_pass(chosen);
  if (without >= std::max(with_all, with_some)) {
    chosen.clear();
  } else if (with_all >= with_some) {
    chosen = willing_;
  }
}

}  // namespace outrider::spec
