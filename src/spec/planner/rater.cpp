#include "spec/planner/rater.h"

#include <algorithm>

namespace outrider::spec {
namespace {

constexpr std::array<double, kSources> kLeaningVariances{0.1, 0.5, 0.1};
constexpr std::size_t kLessonsInARound = 24;
constexpr float kHalfYouth = 24;  // tokens of a reply

// Whether both chains have a token at this depth, and the same ones before it.
bool meet_at(const Chain& a, const Chain& b, int depth) {
  return depth < a.size && depth < b.size && std::equal(a.tokens.begin(), a.tokens.begin() + depth, b.tokens.begin());
}

float verdict(const Chain& rival, int depth, TokenId token) {
  return rival.tokens[depth] == token ? rival.confidence[depth] : -rival.confidence[depth];
}

Rater::Chances share_out(const RatedPosition& position, float best) {
  Rater::Chances chances{position.count, {best}};
  float left = 1 - best;
  for (int i = 1; i < position.count; ++i) {
    chances.all[i] = left * position.candidates[i].chance;
    left -= chances.all[i];
  }
  return chances;
}

}  // namespace

void Rater::open(DraftState& draft_state) {
  for (int source = 0; source < kSources; ++source) {
    for (Leaning& leaning : draft_state.sources[source].leanings) leaning.variance = kLeaningVariances[source];
  }
}

// Each runner-up is rated for the case that the better candidates fail, so a position's chances never pass 1 together.
Rater::Chances Rater::rate_position(DraftState& draft_state, int source, int depth, float reach,
                                    const Floors& floors) const {
  RatedChain& rated = draft_state.sources[source];
  const Chain& chain = rated.chain;
  const Chain& rival = draft_state.sources[kInstant].chain;
  const bool has_rival = source != kInstant && meet_at(chain, rival, depth);
  RatedPosition& position = rated.positions[depth];
  const float youth = kHalfYouth / (kHalfYouth + static_cast<float>(draft_state.written));
  const auto rate = [&](int role, TokenId token, float confidence, bool later) {
    Rating& rating = position.candidates[position.count++];
    const float rival_verdict = has_rival ? verdict(rival, depth, token) : 0;
    rating.evidence = {log_odds(confidence), later, draft_state.sampled, rival_verdict, youth};
    return rating.chance = calibrators_[source][role].chance(rating.evidence, rated.leanings[role]);
  };
  position.count = 0;
  const float best = rate(kBest, chain.tokens[depth], chain.confidence[depth], depth > 0);
  float survival_left = reach * (1 - best);
  float confidence_left = 1 - chain.confidence[depth];
  for (const RunnerUp& other : chain.runners_up[depth]) {
    if (!(other.confidence > 0) || survival_left < floors.runner_up) break;
    const float share = other.confidence / std::max(confidence_left, other.confidence);
    survival_left *= 1 - rate(kRunnerUp, other.token, share, position.count > 1);
    confidence_left -= other.confidence;
  }

  // A block's positions were all seen at once, so they say something even where an earlier one was wrong.
  const bool goes_astray = source == kBlock && depth > 0 && floors.runner_up < 1;
  position.astray =
      goes_astray ? calibrators_[source][kAstray].chance(position.candidates[0].evidence, rated.leanings[kAstray]) : -1;
  const Chances chances = share_out(position, best);
  rated.ranking.add_position(depth, chances.view(),
                             (goes_astray ? share_out(position, position.astray) : Chances{}).view(), floors);
  return chances;
}

// Another drafter's word is evidence about the instant chain too.
void Rater::rate_instant_again(DraftState& draft_state, const Chain& rival, int first, const Floors& floors) const {
  RatedChain& rated = draft_state.sources[kInstant];
  if (!meet_at(rated.chain, rival, first)) return;
  for (int depth = first; meet_at(rated.chain, rival, depth); ++depth) {
    Rating& rating = rated.positions[depth].candidates[0];
    rating.evidence.rival = verdict(rival, depth, rated.chain.tokens[depth]);
    rating.chance = calibrators_[kInstant][kBest].chance(rating.evidence, rated.leanings[kBest]);
  }
  rated.ranking.clear(draft_state.node_limit);
  for (int depth = 0; depth < rated.chain.size; ++depth) {
    const RatedPosition& position = rated.positions[depth];
    rated.ranking.add_position(depth, share_out(position, position.candidates[0].chance).view(), {}, floors);
  }
}

void Rater::rate_whole(DraftState& draft_state, int source, const Floors& floors) const {
  RatedChain& rated = draft_state.sources[source];
  rated.chain.size = std::min(rated.chain.size, draft_state.limit);
  for (int depth = 0; depth < rated.chain.size; ++depth) {
    const float reach = rated.ranking.reach(depth);
    if (reach < 0) {
      rated.chain.size = depth;
    } else {
      rate_position(draft_state, source, depth, reach, floors);
    }
  }
  if (source != kInstant) rate_instant_again(draft_state, rated.chain, 0, floors);
}

Rater::Chances Rater::rate_step(DraftState& draft_state, const Floors& floors) const {
  const int depth = draft_state.steps() - 1;
  rate_instant_again(draft_state, draft_state.sources[kStepwise].chain, depth, floors);
  return rate_position(draft_state, kStepwise, depth, draft_state.survival, floors);
}

void Rater::note(RatedChain& rated, int source, int role, const Rating& rating, bool accepted) {
  undigested_.push_back({source, role, rating, rated.leanings[role], accepted});
  rated.leanings[role].learn(rating.chance, accepted);
}

// A large batch gives more outcomes than the calibrators need, so they take an even sample.
void Rater::digest() {
  for (const Outcome& outcome : undigested_) {
    Decile& decile = deciles_[std::clamp(static_cast<int>(outcome.rating.chance * 10), 0, 9)];
    ++decile.drafts;
    decile.predicted += outcome.rating.chance;
    decile.accepted += outcome.accepted ? 1 : 0;
  }
  for (; next_lesson_ < undigested_.size(); next_lesson_ += 1 + undigested_.size() / kLessonsInARound) {
    const Outcome& outcome = undigested_[next_lesson_];
    calibrators_[outcome.source][outcome.role].learn(outcome.rating.evidence, outcome.accepted, outcome.leaning);
  }
  next_lesson_ -= undigested_.size();
  undigested_.clear();
}

void Rater::judge(DraftState& draft_state, std::span<const TokenId> emitted) {
  draft_state.written += static_cast<int>(emitted.size());
  for (int source = 0; source < kSources; ++source) {
    RatedChain& rated = draft_state.sources[source];
    const int known = std::min(rated.chain.size, static_cast<int>(emitted.size()));
    bool found = true;
    bool astray = false;
    for (int depth = 0; depth < known && found; ++depth) {
      const RatedPosition& position = rated.positions[depth];
      if (astray && position.astray < 0) break;
      const Rating& best = position.candidates[0];
      found = rated.chain.tokens[depth] == emitted[depth];
      note(rated, source, astray ? kAstray : kBest, {best.evidence, astray ? position.astray : best.chance}, found);
      for (int i = 1; i < position.count && !found; ++i) {
        found = rated.chain.runners_up[depth][i - 1].token == emitted[depth];
        note(rated, source, kRunnerUp, position.candidates[i], found);
        astray = true;
      }
    }
  }
}

}  // namespace outrider::spec
