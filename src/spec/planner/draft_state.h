#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "spec/planner/acceptance.h"
#include "spec/planner/tree.h"

namespace outrider::spec {

// Each role has its own calibrator. The third is that of a position's best token on a path through a runner-up.
enum Role : std::uint8_t { Best, Alternative, BestAfterRunnerUp, RoleCount };

struct Rating {
  Evidence evidence;
  float chance = 0;  // a runner-up's is for the case that the better candidates are rejected
};

struct RatedPosition {
  int count = 0;  // the candidates that were likely enough to rate
  std::array<Rating, kCandidates> candidates{};
  float after_runner_up = -1;  // the best token's chance in that role; negative if it was not rated
};

// One drafter's record with one request, and its drafts in this round.
struct Proposal {
  DrafterKind kind = DrafterKind::ModelFree;
  bool available = false;  // the drafter can draft for the request in this round
  int backlog = 0;         // rows that its first step would have to run only to catch up
  int steps = 0;           // taken since the request began
  float survival = 1;      // of the last token of an autoregressive chain
  BestPaths paths;
  Chain chain;  // the drafter appends to this while it runs
  std::array<RequestBias, RoleCount> biases;
  std::array<AcceptanceHistogram, 2> histograms;  // for a round's first step, and for its later ones
  std::array<RatedPosition, kMaxDepth> positions{};

  [[nodiscard]] const AcceptanceHistogram& histogram_at(int depth) const { return histograms[depth > 0 ? 1 : 0]; }
};

// One request as the planner sees it. It comes from Planner::open(), and only the planner writes it.
struct DraftState {
  std::vector<Proposal> proposals;  // by drafter
  int written = 0;                  // tokens of the reply, not counting the one that the prompt gave
  int context = 0;
  bool always = false;
  bool sampled = false;
  int max_depth = 0;  // of this round's tree
  int max_nodes = 0;
  int drafter = 0;  // the plan is to verify the `count` likeliest drafts of this drafter
  int count = 0;

  [[nodiscard]] Tree tree() const { return proposals[drafter].paths.lay_out(proposals[drafter].chain, count); }
  // Gives null if the index is -1 or the drafter is not available.
  [[nodiscard]] const Proposal* find(int index) const {
    return index >= 0 && proposals[index].available ? &proposals[index] : nullptr;
  }
  [[nodiscard]] int longest_chain(DrafterKind kind) const {
    int size = 0;
    for (const Proposal& proposal : proposals) size = std::max(size, proposal.kind == kind ? proposal.chain.size : 0);
    return size;
  }
};

}  // namespace outrider::spec
