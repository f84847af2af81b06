#pragma once

#include <array>

#include "spec/planner/acceptance.h"
#include "spec/planner/chain.h"
#include "spec/planner/tree.h"

namespace outrider::spec {

// The planner tells three kinds of drafter apart: one that takes a timed step for each token, such as MTP; one that
// gives its whole chain at once for nothing, such as lookup; and one that gives it for one timed pass, such as DFlash.
inline constexpr int kStepwise = 0;
inline constexpr int kInstant = 1;
inline constexpr int kBlock = 2;
inline constexpr int kSources = 3;

// A candidate is the best at its position, a runner-up, or the best on a path that has taken a runner-up before it.
inline constexpr int kBest = 0;
inline constexpr int kRunnerUp = 1;
inline constexpr int kAstray = 2;
inline constexpr int kRoles = 3;

struct Rating {
  Evidence evidence;
  float chance = 0;  // calibrated, given that the path before it is accepted and no better candidate is
};

struct RatedPosition {
  int count = 0;  // of the candidates that were worth rating
  std::array<Rating, kCandidates> candidates{};
  float astray = -1;  // the best one's chance in that role; negative if it was not rated
};

struct RatedChain {
  Ranking ranking;
  std::array<Leaning, kRoles> leanings;
  Chain chain;
  std::array<RatedPosition, kMaxDepth> positions{};
};

// One request as the planner sees it. It comes from Planner::open() and lasts as long as the request.
struct DraftState {
  // The caller's, for each round.
  int limit = 0;  // the most drafts it may verify; the planner may lower it to the depth that is wanted
  int context = 0;
  int shortlist = 0;    // for its drafters
  int backlog = 0;      // rows that its first step would have to run besides the one that drafts
  bool always = false;  // verify a draft whether or not that pays
  bool sampled = false;
  bool can_step = false;   // the stepwise drafter serves it
  bool can_block = false;  // the block drafter does

  // The plan: verify the `count` likeliest drafts of this source.
  int source = kStepwise;
  int count = 0;

  // The planner's own.
  int node_limit = 0;
  int written = 0;  // tokens of the reply
  int steps_taken = 0;
  int passes_taken = 0;
  float survival = 1;               // of the stepwise chain's last draft
  std::array<Outlook, 2> outlooks;  // of the stepwise drafter's first and later steps
  Outlook block_outlook;

  std::array<RatedChain, kSources> sources;  // the caller fills their chains

  [[nodiscard]] Tree tree() const { return sources[source].ranking.lay_out(sources[source].chain, count); }
  [[nodiscard]] int steps() const { return sources[kStepwise].chain.size; }  // in this round
  [[nodiscard]] const Outlook& outlook_at(int depth) const { return outlooks[depth > 0 ? 1 : 0]; }
};

}  // namespace outrider::spec
