#include "spec/planner/acceptance_model.h"

#include <algorithm>

namespace outrider::spec {
namespace {

constexpr std::size_t kSamplesInARound = 24;
constexpr float kEarlyTokens = 24;  // so many tokens into a reply, its earliness has fallen to a half

// Whether both chains have a token at this depth, and the same ones before it.
bool meet_at(const Chain& a, const Chain& b, int depth) {
  return depth < a.size && depth < b.size && std::equal(a.tokens.begin(), a.tokens.begin() + depth, b.tokens.begin());
}

float agreement(const Chain& other, int depth, TokenId token) {
  return other.tokens[depth] == token ? other.confidence[depth] : -other.confidence[depth];
}

// Each runner-up was rated for the case that the better candidates fail, so the results add up to at most 1.
AcceptanceModel::Chances share_out(const RatedPosition& position, float best) {
  AcceptanceModel::Chances chances{position.count, {best}};
  float left = 1 - best;
  for (int i = 1; i < position.count; ++i) {
    chances.all[i] = left * position.candidates[i].chance;
    left -= chances.all[i];
  }
  return chances;
}

}  // namespace

// `parent` is the survival of the likeliest path that leads to the position.
AcceptanceModel::Chances AcceptanceModel::rate_position(DraftState& request, int drafter, int depth, float parent,
                                                        const MinSurvival& least) const {
  Proposal& proposal = request.proposals[drafter];
  const Chain& chain = proposal.chain;
  const auto witness = std::ranges::find_if(request.proposals, [&](const Proposal& other) {
    return other.kind == DrafterKind::ModelFree && &other != &proposal && meet_at(chain, other.chain, depth);
  });
  RatedPosition& position = proposal.positions[depth];
  const float earliness = kEarlyTokens / (kEarlyTokens + static_cast<float>(request.written));
  const auto chance = [&](Role role, const Rating& rating) {
    return calibrators_[drafter][role].chance(rating.evidence, proposal.biases[role]);
  };
  const auto rate = [&](Role role, TokenId token, float confidence, bool later) {
    Rating& rating = position.candidates[position.count++];
    const float agreed = witness != request.proposals.end() ? agreement(witness->chain, depth, token) : 0;
    rating.evidence = {log_odds(confidence), later, request.sampled, agreed, earliness};
    return rating.chance = chance(role, rating);
  };
  position.count = 0;
  const float best = rate(Best, chain.tokens[depth], chain.confidence[depth], depth > 0);
  float survival_left = parent * (1 - best);
  float confidence_left = 1 - chain.confidence[depth];
  for (const RunnerUp& other : chain.runners_up[depth]) {
    if (!(other.confidence > 0) || survival_left < least.runner_up) break;
    const float share = other.confidence / std::max(confidence_left, other.confidence);
    survival_left *= 1 - rate(Alternative, other.token, share, position.count > 1);
    confidence_left -= other.confidence;
  }

  // A block's positions were all predicted at once, so they say something even where an earlier best token was wrong.
  const bool branches_on = proposal.kind == DrafterKind::Block && depth > 0 && least.runner_up < 1;
  position.after_runner_up = branches_on ? chance(BestAfterRunnerUp, position.candidates[0]) : -1;
  const Chances chances = share_out(position, best);
  const Chances after_runner_up = branches_on ? share_out(position, position.after_runner_up) : Chances{};
  proposal.paths.add_position(depth, chances.view(), after_runner_up.view(), least);
  return chances;
}

// The model-free drafters ran first, so whether this other chain agrees with theirs is new evidence about them.
void AcceptanceModel::rate_model_free_again(DraftState& request, const Chain& other, int first,
                                            const MinSurvival& least) const {
  for (std::size_t drafter = 0; drafter < calibrators_.size(); ++drafter) {
    Proposal& proposal = request.proposals[drafter];
    if (proposal.kind != DrafterKind::ModelFree || !meet_at(proposal.chain, other, first)) continue;
    for (int depth = first; meet_at(proposal.chain, other, depth); ++depth) {
      Rating& rating = proposal.positions[depth].candidates[0];
      rating.evidence.agreement = agreement(other, depth, proposal.chain.tokens[depth]);
      rating.chance = calibrators_[drafter][Best].chance(rating.evidence, proposal.biases[Best]);
    }
    proposal.paths.clear(request.max_nodes);
    for (int depth = 0; depth < proposal.chain.size; ++depth) {
      const RatedPosition& position = proposal.positions[depth];
      proposal.paths.add_position(depth, share_out(position, position.candidates[0].chance).view(), {}, least);
    }
  }
}

void AcceptanceModel::rate_chain(DraftState& request, int drafter, const MinSurvival& least) const {
  Proposal& proposal = request.proposals[drafter];
  const int size = std::min(proposal.chain.size, request.max_depth);
  int depth = 0;
  for (; depth < size; ++depth) {
    const float parent = proposal.paths.best_parent(depth);
    if (parent < 0) break;
    rate_position(request, drafter, depth, parent, least);
  }
  proposal.chain.size = depth;
  if (proposal.kind != DrafterKind::ModelFree) rate_model_free_again(request, proposal.chain, 0, least);
}

AcceptanceModel::Chances AcceptanceModel::rate_last(DraftState& request, int drafter, const MinSurvival& least) const {
  const Proposal& proposal = request.proposals[drafter];
  rate_model_free_again(request, proposal.chain, proposal.chain.size - 1, least);
  return rate_position(request, drafter, proposal.chain.size - 1, proposal.survival, least);
}

// A large batch gives more outcomes than the calibrators need, so they take an even sample.
void AcceptanceModel::learn() {
  for (const Outcome& outcome : outcomes_) {
    Decile& decile = deciles_[std::clamp(static_cast<int>(outcome.rating.chance * 10), 0, 9)];
    ++decile.drafts;
    decile.predicted += outcome.rating.chance;
    decile.accepted += outcome.accepted ? 1 : 0;
  }
  for (; next_sample_ < outcomes_.size(); next_sample_ += 1 + outcomes_.size() / kSamplesInARound) {
    const Outcome& outcome = outcomes_[next_sample_];
    outcome.calibrator->learn(outcome.rating.evidence, outcome.accepted, outcome.bias);
  }
  next_sample_ -= outcomes_.size();
  outcomes_.clear();
}

void AcceptanceModel::observe(DraftState& request, std::span<const TokenId> emitted) {
  request.written += static_cast<int>(emitted.size());
  for (std::size_t drafter = 0; drafter < calibrators_.size(); ++drafter) {
    Proposal& proposal = request.proposals[drafter];
    const auto record = [&](Role role, const Rating& rating, bool accepted) {
      outcomes_.push_back({&calibrators_[drafter][role], rating, proposal.biases[role], accepted});
      proposal.biases[role].learn(rating.chance, accepted);
    };
    const int known = std::min(proposal.chain.size, static_cast<int>(emitted.size()));
    bool found = true;
    Role role = Best;
    for (int depth = 0; depth < known && found; ++depth) {
      const RatedPosition& position = proposal.positions[depth];
      if (role != Best && position.after_runner_up < 0) break;
      const Rating& best = position.candidates[0];
      found = proposal.chain.tokens[depth] == emitted[depth];
      record(role, {best.evidence, role == Best ? best.chance : position.after_runner_up}, found);
      for (int i = 1; i < position.count && !found; ++i) {
        found = proposal.chain.runners_up[depth][i - 1].token == emitted[depth];
        record(Alternative, position.candidates[i], found);
        role = BestAfterRunnerUp;
      }
    }
  }
}

}  // namespace outrider::spec
