#include "spec/simulation.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "ops/sample.h"
#include "spec/scripted_drafters.h"

namespace outrider::simulation {
namespace {

using spec::DrafterKind;
using spec::kCandidates;
using spec::kMaxDepth;

// The planner always has these three drafters, and the world's rivals after them. The model-free one never drafts.
constexpr int kAutoregressive = 0;
constexpr int kBlock = 2;
constexpr int kFirstRival = 3;
constexpr int kTarget = -1;

// The right token is always this one, unless a path has gone astray for good.
constexpr TokenId kRight = 1;

// One request in one round. Every policy meets the same drafts.
struct Scene {
  const World& world;
  int round;
  int request;

  [[nodiscard]] double uniform(int drafter, int depth, int purpose) const {
    const std::uint64_t key = (((world.seed * 100003ULL + round) * 64 + request) * 16 + depth) * 2 + purpose;
    const std::uint64_t bits =
        ops::mix_bits(ops::mix_bits(key) + (drafter == kTarget ? 3 : drafter + drafter / kFirstRival));
    return (static_cast<double>(bits >> 11) + 0.5) * 0x1p-53;
  }

  [[nodiscard]] std::array<double, kCandidates> chances(int drafter, int depth) const {
    const double mean = drafter >= kFirstRival ? world.rivals[drafter - kFirstRival].acceptance(round)
                        : drafter == kBlock    ? world.block.acceptance(request, round)
                                               : world.acceptance[request % world.acceptance.size()];
    std::array<double, kCandidates> all{std::pow(uniform(drafter, depth, 0), 1 / mean - 1)};
    double left = 1 - all[0];
    for (int i = 1; i < kCandidates; ++i) left -= all[i] = left * world.runner_up;
    return all;
  }

  void draft(int drafter, spec::Chain& chain) const {
    const std::array<double, kCandidates> all = chances(drafter, chain.size);
    const double best = all[0] / (all[0] + (1 - all[0]) * std::exp(-world.overconfidence));
    double luck = uniform(drafter, chain.size, 1);
    const auto token = [&](int choice) {
      const bool right = luck >= 0 && luck < all[choice];
      luck -= all[choice];
      return right ? kRight : kRight + 1 + choice;
    };
    const TokenId first = token(0);
    spec::RunnersUp others;
    for (int i = 1; i < kCandidates; ++i)
      others[i - 1] = {token(i), static_cast<float>(all[i] * (1 - best) / (1 - all[0]))};
    chain.push(first, static_cast<float>(best), others);
  }

  // Adds the survivals of all of a block's paths that are worth a thought.
  void list_paths(int depth, double survival, bool astray, std::vector<double>& survivals) const {
    if (depth == world.block.depth) return;
    const std::array<double, kCandidates> all = chances(kBlock, depth);
    for (int i = 0; i < kCandidates; ++i) {
      const double child = survival * all[i] * (astray ? world.block.after_runner_up : 1);
      if (child < 0.02) continue;
      survivals.push_back(child);
      list_paths(depth + 1, child, astray || i > 0, survivals);
    }
  }

  // Gives the tokens that were to be expected, and those that came.
  [[nodiscard]] std::pair<double, std::vector<TokenId>> verify(const spec::DraftState& draft_state) const {
    struct Path {
      double survival = 1;
      bool astray = false;
      bool accepted = true;
    };
    const spec::Chain& chain = draft_state.proposals[draft_state.drafter].chain;
    const spec::Tree tree = draft_state.tree();
    const auto right_after = [&](const Path& path, int depth) {
      return path.astray && uniform(kTarget, depth, 0) > world.block.after_runner_up ? 0 : kRight;
    };
    std::array<Path, kMaxDepth + 1> paths;
    double expected = 1;
    std::vector<TokenId> emitted{kRight};
    for (const auto [token, depth] : tree.drafts()) {
      int choice = 0;
      while (token != (choice == 0 ? chain.tokens[depth] : chain.runners_up[depth].at(choice - 1).token)) ++choice;
      const Path& parent = paths[depth];
      const double chance =
          chances(draft_state.drafter, depth)[choice] * (parent.astray ? world.block.after_runner_up : 1);
      const Path& path = paths[depth + 1] = {parent.survival * chance, parent.astray || choice > 0,
                                             parent.accepted && token == right_after(parent, depth)};
      expected += path.survival;
      if (path.accepted) emitted.push_back(right_after(path, depth + 1));
    }
    return {expected, emitted};
  }
};

double step_seconds(const World& world, int requests) {
  return requests == 0 ? 0 : world.draft_seconds + world.draft_seconds_per_request * requests;
}

double pass_seconds(const World& world, int requests) {
  return requests == 0 ? 0 : world.block.seconds + world.block.seconds_per_request * requests;
}

struct Totals {
  double tokens = 0;
  double seconds = 0;
};

// Steps while a chain's survival is at least `stop`. Without a rate it verifies the whole chain and nothing else.
struct Policy {
  int depth = 0;
  double stop = 0;
  std::optional<double> rate;
  int passing = 0;  // bit 0 gives the even requests to the block drafter, and bit 1 the odd ones
};

// What a policy could know of a scene, worked out once for all policies.
struct Truth {
  std::array<std::array<double, kCandidates>, kMaxDepth> steps;
  std::vector<double> block;
};
using Truths = std::vector<std::vector<Truth>>;  // by round and request

void keep_best(std::vector<double>& survivals) {
  std::ranges::sort(survivals, std::greater());
  survivals.resize(std::min<std::size_t>(survivals.size(), kMaxDepth));
}

Truths find_truths(const World& world, int first, int end, int depth) {
  Truths truths(end);
  for (int round = first; round < end; ++round) {
    for (int request = 0; request < world.requests(round); ++request) {
      const Scene scene{world, round, request};
      Truth& truth = truths[round].emplace_back();
      for (int i = 0; i < depth; ++i) truth.steps[i] = scene.chances(kAutoregressive, i);
      if (world.block.acceptance) scene.list_paths(0, 1, false, truth.block);
      keep_best(truth.block);
    }
  }
  return truths;
}

double policy_goodput(const World& world, const Truths& truths, const Policy& policy) {
  const int candidates = policy.rate && world.runner_up > 0 ? kCandidates : 1;
  Totals totals;
  std::vector<double> survivals;
  std::vector<double> own;
  for (int round = 0; round < std::ssize(truths); ++round) {
    const int requests = static_cast<int>(truths[round].size());
    if (requests == 0) continue;
    std::array<int, kMaxDepth> stepping{};
    int passing = 0;
    survivals.clear();
    for (int request = 0; request < requests; ++request) {
      const Truth& truth = truths[round][request];
      const bool passes = (policy.passing >> request % 2 & 1) != 0;
      own.clear();
      if (passes) own = truth.block;
      passing += passes ? 1 : 0;
      double survival = 1;
      for (int i = 0; !passes && i < policy.depth && survival >= policy.stop; ++i) {
        ++stepping[i];
        for (int j = 0; j < candidates; ++j) own.push_back(survival * truth.steps[i][j]);
        survival *= truth.steps[i][0];
      }
      if (own.size() > kMaxDepth) keep_best(own);
      survivals.insert(survivals.end(), own.begin(), own.end());
    }
    for (const int count : stepping) totals.seconds += step_seconds(world, count);
    totals.seconds += pass_seconds(world, passing);
    std::ranges::sort(survivals, std::greater());
    Totals best{static_cast<double>(requests), world.verify_seconds(requests, round)};
    double tokens = requests;
    for (int n = 0; n < std::ssize(survivals) && requests + n < spec::kMaxRows; ++n) {
      tokens += survivals[n];
      const double seconds = world.verify_seconds(requests + n + 1, round);
      if (!policy.rate || tokens - best.tokens > *policy.rate * (seconds - best.seconds)) best = {tokens, seconds};
    }
    totals.tokens += best.tokens;
    totals.seconds += best.seconds;
  }
  return totals.tokens / totals.seconds;
}

}  // namespace

spec::Planner make_planner(const World& world) {
  std::vector kinds{DrafterKind::Autoregressive, DrafterKind::ModelFree, DrafterKind::Block};
  for (const Rival& rival : world.rivals) kinds.push_back(rival.kind);
  return spec::Planner(kinds);
}

double fixed_goodput(const World& world, int first, int end, int depth) {
  return policy_goodput(world, find_truths(world, first, end, depth), {.depth = depth});
}

double best_goodput(const World& world, int first, int end) {
  constexpr int kAllPass = 3;
  const Truths truths = find_truths(world, first, end, kMaxDepth);
  double best = policy_goodput(world, truths, {});
  for (int pass = 0; pass < 2; ++pass) {
    if (world.block.acceptance) best = std::max(best, policy_goodput(world, truths, {0, 0, best, kAllPass}));
    const int splits = world.block.acceptance && world.requests(first) > 1 ? kAllPass : 1;
    for (int passing = 0; world.autoregressive && passing < splits; ++passing) {
      for (const int depth : {1, 2, 3, 4, 5, 7, 10, 15}) {
        for (const double stop : {0.02, 0.08, 0.15, 0.25, 0.4, 0.55, 0.7, 0.85}) {
          best = std::max(best, policy_goodput(world, truths, {depth, stop, best, passing}));
        }
      }
    }
  }
  return best;
}

double planned_goodput(const World& world, int first, int end, spec::Planner& planner) {
  std::mt19937 random(world.seed);
  Totals totals;
  const auto spend = [&](double seconds) {
    totals.seconds += seconds;
    const double stretch = std::bernoulli_distribution(world.interruptions)(random) ? 3 : 1;
    return seconds * stretch * std::exp(std::normal_distribution(0.0, world.noise)(random));
  };
  std::vector<spec::DraftState> draft_states;
  int round = 0;
  const auto is_block = [&](int drafter) { return draft_states[0].proposals[drafter].kind == DrafterKind::Block; };
  spec::ScriptedDrafters drafters;
  drafters.backlog_of = [&](int drafter, int /*request*/) {
    const bool available = drafter >= kFirstRival || (drafter == kAutoregressive && world.autoregressive) ||
                           (drafter == kBlock && world.block.acceptance);
    return available ? std::optional(0) : std::nullopt;
  };
  drafters.extend = [&](int drafter, int request, spec::Chain& chain) {
    const int size = is_block(drafter) ? world.block.depth : chain.size + 1;
    while (chain.size < size) Scene{world, round, request}.draft(drafter, chain);
  };
  drafters.measure = [&](int drafter, int count) -> spec::DraftRunner::Measured {
    if (is_block(drafter)) return {count * (world.block.depth + 1), spend(pass_seconds(world, count))};
    return {count, spend(step_seconds(world, count))};
  };
  for (; round < end; ++round) {
    if (round == first) totals = {};
    const int requests = world.requests(round);
    draft_states.resize(requests, planner.open());
    drafters.requests.clear();
    for (spec::DraftState& state : draft_states) drafters.requests.push_back({&state, kMaxDepth, 200 + round % 1000});
    drafters.plan(planner, world.shape);
    planner.learn();

    int rows = 0;
    for (int request = 0; request < requests; ++request) {
      const auto [expected, emitted] = Scene{world, round, request}.verify(draft_states[request]);
      rows += 1 + draft_states[request].count;
      totals.tokens += expected;
      planner.observe_tokens(draft_states[request], emitted);
    }
    planner.observe_verification(rows, spend(world.verify_seconds(rows, round)));
  }
  return totals.tokens / totals.seconds;
}

double planned_goodput(const World& world, int first, int end) {
  spec::Planner planner = make_planner(world);
  return planned_goodput(world, first, end, planner);
}

}  // namespace outrider::simulation
