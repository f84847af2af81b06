// The planner with a model-free drafter alone. Here a chance belongs to a place in the text, and not to a round.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <limits>
#include <random>
#include <vector>

#include "spec/scripted_drafters.h"

namespace outrider::spec {
namespace {

constexpr TokenId kRight = 1;
constexpr TokenId kWrong = 2;

struct Place {
  double confidence;
  double chance;
};

// Requests that write one reply after another. A round takes a second for each request, and `row_seconds` a draft.
struct Copying {
  std::function<Place(int position)> place;
  int length = 0;
  int requests = 1;
  double row_seconds = 0;

  [[nodiscard]] int most_drafts(int position) const { return std::min(kMaxDepth, length - position - 1); }

  // Of a policy that knows the chances and costs, worked out backwards from the reply's end.
  [[nodiscard]] double best_goodput() const {
    std::vector<double> seconds_left(length + 1);
    for (int position = length - 1; position >= 0; --position) {
      double best = std::numeric_limits<double>::max();
      double survival = 1;
      double after_misses = 0;
      for (int drafts = 0; drafts <= most_drafts(position); ++drafts) {
        const double after = survival * seconds_left[position + drafts + 1];
        best = std::min(best, 1 + row_seconds * drafts + after_misses + after);
        const double chance = place(position + drafts).chance;
        after_misses += (1 - chance) * after;
        survival *= chance;
      }
      seconds_left[position] = best;
    }
    return length / seconds_left[0];
  }

  [[nodiscard]] double planned_goodput(int first, int end) const {
    Planner planner(std::array{DrafterKind::ModelFree});
    // As at start-up.
    for (const int rows : {1, 2, 4, 8, 16}) planner.verify_costs().observe({rows, 1}, 1 + row_seconds * (rows - 1));
    std::mt19937 random;
    std::vector<DraftState> draft_states(requests, planner.open());
    std::vector<Chain> chains(requests);
    ScriptedDrafters drafters;
    drafters.extend = [&](int, int request, Chain& chain) { chain = chains[request]; };
    double tokens = 0;
    double seconds = 0;
    for (int round = 0; round < end; ++round) {
      if (round == first) tokens = seconds = 0;
      drafters.requests.clear();
      for (int i = 0; i < requests; ++i) {
        if (draft_states[i].written == length) draft_states[i] = planner.open();
        const int position = draft_states[i].written;
        chains[i] = draft(position, random);
        drafters.requests.push_back({&draft_states[i], most_drafts(position), position});
      }
      drafters.plan(planner);
      planner.learn();
      int drafts = 0;
      for (DraftState& draft_state : draft_states) {
        drafts += draft_state.count;
        tokens += verify(planner, draft_state);
      }
      const double round_seconds = requests + row_seconds * drafts;
      planner.observe_verification(requests + drafts, round_seconds);
      seconds += round_seconds;
    }
    return tokens / seconds;
  }

  [[nodiscard]] double share_of_best() const {
    const double share = planned_goodput(2000 / requests, 40000 / requests) / best_goodput();
    std::cout << "ratio " << share << '\n';
    return share;
  }

  [[nodiscard]] Chain draft(int position, std::mt19937& random) const {
    Chain chain;
    while (chain.size < most_drafts(position)) {
      const auto [confidence, chance] = place(position + chain.size);
      chain.push(std::bernoulli_distribution(chance)(random) ? kRight : kWrong, static_cast<float>(confidence));
    }
    return chain;
  }

  static int verify(Planner& planner, DraftState& draft_state) {
    const auto drafts = std::span(draft_state.proposals[0].chain.tokens).first(draft_state.count);
    const int emitted = 1 + static_cast<int>(std::ranges::find(drafts, kWrong) - drafts.begin());
    planner.observe_tokens(draft_state, std::vector(emitted, kRight));
    return emitted;
  }
};

TEST(Copying, TriesADoubtfulStartBeforeItVerifiesTheWholePassage) {
  const auto passages = [](int position) {
    const int within = position % 40;
    const double chance = within < 20 ? 0.1 : (within == 20 ? 0.65 : 0.99);
    return Place{chance, chance};
  };
  for (const int requests : {1, 8}) {
    for (const double row_seconds : {0.02, 0.3, 0.5}) {
      EXPECT_GE((Copying{passages, 400, requests, row_seconds}.share_of_best()), 0.96)
          << requests << " " << row_seconds;
    }
  }
}

TEST(Copying, LearnsThatMatchesMisleadAtTheStartOfAReply) {
  const auto settling = [](int position) { return Place{0.9, 0.98 - 0.7 * std::exp(-position / 16.0)}; };
  for (const int requests : {1, 8}) EXPECT_GE((Copying{settling, 128, requests, 0.4}.share_of_best()), 0.97);
}

}  // namespace
}  // namespace outrider::spec
