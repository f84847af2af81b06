#include "spec/planner/planner.h"

#include <gtest/gtest.h>

#include <cmath>
#include <iostream>
#include <string>

#include "ops/device.h"
#include "spec/scripted_drafters.h"
#include "spec/simulation.h"

namespace outrider::simulation {
namespace {

constexpr int kSeeds = 4;

auto linear(double per_row) {
  return [=](int rows, int) { return 1 + per_row * (rows - 1); };
}

auto cliff_after(int edge) {
  return [=](int rows, int) { return (1 + 0.1 * rows / edge) * (rows > edge ? 1.7 : 1); };
}

// Shaped like a mixture of experts on a GPU: dear rows at first, as each brings new experts, and padded dense products.
double experts(int rows, int /*round*/) {
  return 0.85 + 3.5 * (1 - std::pow(31.0 / 32, rows)) + 0.01 * ops::padded_rows(rows);
}

auto always(int requests) {
  return [=](int) { return requests; };
}

template <typename Ratio>
double mean_over_seeds(World world, Ratio ratio) {
  double sum = 0;
  for (world.seed = 1; world.seed <= kSeeds; ++world.seed) sum += ratio(world);
  std::cout << "ratio " << sum / kSeeds << '\n';
  return sum / kSeeds;
}

double share_of_best(const World& world, int first = 100, int end = 300) {
  return mean_over_seeds(world,
                         [&](const World& w) { return planned_goodput(w, first, end) / best_goodput(w, first, end); });
}

double gain_over_fixed(const World& world, int first, int end) {
  return mean_over_seeds(world, [&](const World& w) {
    double best = 0;
    for (const int depth : {0, 1, 2, 3, 5, 7}) best = std::max(best, fixed_goodput(w, first, end, depth));
    return planned_goodput(w, first, end) / best;
  });
}

void expect_calibrated(const World& world) {
  spec::Planner planner = make_planner(world);
  planned_goodput(world, 0, 6000, planner);
  for (const spec::Decile& decile : planner.deciles()) {
    ASSERT_GT(decile.drafts, 300);
    EXPECT_NEAR(decile.predicted / decile.drafts, static_cast<double>(decile.accepted) / decile.drafts, 0.05);
  }
}

double gain_over_chains(const World& world) {
  return mean_over_seeds(world, [&](const World& w) {
    World chains = w;
    chains.shape.nodes = 0;
    return planned_goodput(w, 100, 300) / planned_goodput(chains, 100, 300);
  });
}

auto even_and_odd(double even, double odd) {
  return [=](int request, int /*round*/) { return request % 2 == 0 ? even : odd; };
}

TEST(Planner, KeepsVerificationWithinATimeLimit) {
  for (const std::optional<double> limit : {std::optional<double>(), {2.0}, {0.1}}) {
    int most_rows = 0;
    const auto seconds = [&](int rows, int round) {
      if (round >= 200) most_rows = std::max(most_rows, rows);
      return 1 + 0.025 * rows;
    };
    planned_goodput({.verify_seconds = seconds, .requests = always(16), .shape = {.most_seconds = limit}}, 200, 300);
    // Two seconds buy 40 rows, and no limit can take away a request's own row.
    EXPECT_GE(most_rows, limit ? (limit > 1 ? 34 : 16) : 56);
    EXPECT_LE(most_rows, limit ? (limit > 1 ? 44 : 16) : 256);
  }
}

TEST(Planner, FindsTheBestPlanWhenRowsAreNearlyFree) {
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.005)}), 0.97);
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.002), .requests = always(8), .acceptance = {0.85, 0.55}}), 0.97);
}

TEST(Planner, FindsTheBestPlanWhenRowsAreCostly) {
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.4)}), 0.97);
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.15), .requests = always(8), .acceptance = {0.85, 0.55}}), 0.97);
}

TEST(Planner, StopsAtACostCliff) {
  for (const int edge : {4, 6}) {
    EXPECT_GE(share_of_best({.verify_seconds = cliff_after(edge), .draft_seconds = 0.02, .acceptance = {0.85}}), 0.97);
  }
  EXPECT_GE(share_of_best({.verify_seconds = cliff_after(16), .requests = always(4)}), 0.97);
  EXPECT_GE(share_of_best({.verify_seconds = cliff_after(64), .requests = always(16)}), 0.97);
}

TEST(Planner, CrossesACliffWhenTheRowsBeyondAreCheap) {
  const auto cost = [](int rows, int) { return rows == 1 ? 1 : 1.9 + 0.01 * rows; };
  EXPECT_GE(share_of_best({.verify_seconds = cost, .draft_seconds = 0.02, .acceptance = {0.85}}), 0.97);
}

TEST(Planner, FollowsCostsThatDrift) {
  const auto dearer = [](int rows, int round) { return (1 + round / 600.0) * (1 + 0.0006 * round * (rows - 1)); };
  EXPECT_GE(share_of_best({.verify_seconds = dearer}, 400, 600), 0.97);
  const auto cheaper = [](int rows, int round) { return 1 + 0.0006 * (600 - round) * (rows - 1); };
  EXPECT_GE(share_of_best({.verify_seconds = cheaper}, 400, 600), 0.97);
  const auto sudden = [](int rows, int round) { return round < 200 ? 1 + 0.02 * rows : 2 + 0.8 * rows; };
  EXPECT_GE(share_of_best({.verify_seconds = sudden}, 300, 500), 0.97);
}

TEST(Planner, SeesThroughAnOverconfidentDrafter) {
  const World world{.verify_seconds = linear(0.15), .acceptance = {0.55}, .overconfidence = 2.5};
  EXPECT_GE(share_of_best(world), 0.97);
  expect_calibrated(world);
}

TEST(Planner, IsNotMisledByInterruptions) {
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.15), .noise = 0.08, .interruptions = 0.05}), 0.97);
}

TEST(Planner, CostsLittleWhereSpeculationNeverPays) {
  const auto share_of_plain = [](const World& w) {
    return planned_goodput(w, 100, 1000) / fixed_goodput(w, 100, 1000, 0);
  };
  EXPECT_GE(mean_over_seeds({.verify_seconds = linear(1), .draft_seconds = 0.15}, share_of_plain), 0.98);
  EXPECT_GE(mean_over_seeds({.verify_seconds = linear(1), .requests = always(16)}, share_of_plain), 0.98);
  const World wrong_weights{
      .verify_seconds = linear(0.1), .draft_seconds = 0.1, .acceptance = {0.02}, .overconfidence = 6};
  EXPECT_GE(mean_over_seeds(wrong_weights, share_of_plain), 0.98);
}

TEST(Planner, StartsDraftingAgainWhenItComesToPay) {
  const auto cost = [](int rows, int round) { return 1 + (round < 300 ? 1 : 0.05) * (rows - 1); };
  EXPECT_GE(share_of_best({.verify_seconds = cost, .draft_seconds = 0.1}, 700, 900), 0.97);
}

TEST(Planner, KeepsUpWithEveryFixedDepthFromItsFirstRound) {
  for (const int requests : {1, 2, 4, 8, 16, 32}) {
    for (const double acceptance : {0.85, 0.6}) {
      const World world{.verify_seconds = experts, .requests = always(requests), .acceptance = {acceptance}};
      EXPECT_GE(gain_over_fixed(world, 0, 150), 0.97) << requests << " requests at " << acceptance;
    }
  }
}

TEST(Planner, BeatsEveryFixedDepthOnAMixedLoadThatComesAndGoes) {
  const auto requests = [](int round) { return 1 + std::abs(round / 10 % 30 - 15); };
  EXPECT_GE(gain_over_fixed({.verify_seconds = experts, .requests = requests, .acceptance = {0.9, 0.5}}, 0, 600), 1.05);
}

TEST(Trees, BeatChainsWhereRowsAreCheap) {
  const World world{.verify_seconds = cliff_after(8), .acceptance = {0.55}, .runner_up = 0.5};
  EXPECT_GE(share_of_best(world), 0.97);
  EXPECT_GE(gain_over_chains(world), 1.15);
  EXPECT_GE(share_of_best({.verify_seconds = linear(0.005), .acceptance = {0.85}, .runner_up = 0.5}), 0.97);
  EXPECT_GE(share_of_best(
                {.verify_seconds = linear(0.004), .requests = always(8), .acceptance = {0.85, 0.55}, .runner_up = 0.5}),
            0.97);
}

TEST(Trees, LoseNothingWhereRowsAreDear) {
  for (const int requests : {1, 4, 16, 32}) {
    const World world{
        .verify_seconds = experts, .requests = always(requests), .acceptance = {0.6, 0.85}, .runner_up = 0.4};
    EXPECT_GE(gain_over_chains(world), 0.995) << requests << " requests";
  }
}

TEST(Trees, OfAFixedSizeGrowAsDeepAsTheTextAllows) {
  for (const double acceptance : {0.5, 0.9}) {
    World world{.verify_seconds = linear(0), .draft_seconds = 0.01, .acceptance = {acceptance}, .runner_up = 0.5};
    world.shape.nodes = spec::kMaxDepth;
    EXPECT_GE(share_of_best(world), 0.97) << acceptance;
  }
}

TEST(Trees, LearnWhatABlockIsWorthBeneathARunnerUp) {
  for (const double astray : {1.0, 0.2}) {
    const World world{.verify_seconds = linear(0.02),
                      .overconfidence = 1,
                      .runner_up = 0.5,
                      .autoregressive = false,
                      .block = {.acceptance = even_and_odd(0.65, 0), .after_runner_up = astray}};
    EXPECT_GE(share_of_best(world, 300, 500), 0.97) << astray;
    EXPECT_GE(gain_over_chains(world), 1.1) << astray;
    expect_calibrated(world);
  }
}

TEST(BlockDrafter, ServesTheRequestsForWhichItPays) {
  const auto share = [](int requests, double even, double odd) {
    return share_of_best({.verify_seconds = linear(0.01),
                          .draft_seconds = 0.08,
                          .requests = always(requests),
                          .acceptance = {0.8, 0.65},
                          .runner_up = 0.4,
                          .block = {.acceptance = even_and_odd(even, odd)}});
  };
  EXPECT_GE(share(1, 0.9, 0), 0.97);
  EXPECT_GE(share(1, 0.45, 0), 0.97);
  EXPECT_GE(share(2, 0.92, 0.3), 0.97);
  EXPECT_GE(share(6, 0.92, 0.3), 0.97);
}

TEST(BlockDrafter, IsTakenUpAndPutDownAsTheTextChanges) {
  const auto acceptance = [](int /*request*/, int round) { return round / 200 == 1 ? 0.92 : 0.35; };
  const World world{
      .verify_seconds = linear(0.02), .draft_seconds = 0.08, .acceptance = {0.7}, .block = {.acceptance = acceptance}};
  EXPECT_GE(share_of_best(world, 250, 400), 0.97);
  EXPECT_GE(share_of_best(world, 430, 600), 0.97);
}

TEST(BlockDrafter, CostsLittleWhereItNeverPays) {
  const auto comes_and_goes = [](int round) { return 8 + round % 8; };
  for (World world :
       {World{.verify_seconds = linear(1)}, World{.verify_seconds = experts, .requests = comes_and_goes}}) {
    world.block.acceptance = even_and_odd(0.2, 0.2);
    EXPECT_GE(mean_over_seeds(world,
                              [](const World& with) {
                                World without = with;
                                without.block = {};
                                return planned_goodput(with, 100, 400) / planned_goodput(without, 100, 400);
                              }),
              0.98);
  }
}

// Two drafters are autoregressive and two give blocks. One is right 9 times in 10 and the others 4, and at round 300
// the next one takes its place.
TEST(FourDrafters, TheBestIsFoundAndFollowed) {
  using enum spec::DrafterKind;
  for (const int requests : {1, 6}) {
    for (const int first_best : {1, 2, 3}) {
      const auto acceptance = [=](int drafter) {
        return [=](int round) { return drafter == (round < 300 ? first_best : first_best % 3 + 1) ? 0.9 : 0.4; };
      };
      const World four{.verify_seconds = linear(0.02),
                       .requests = always(requests),
                       .acceptance = {0.6},
                       .block = {.acceptance = [=](int, int round) { return acceptance(1)(round); }},
                       .rivals = {{Autoregressive, acceptance(2)}, {Block, acceptance(3)}}};
      // The yardstick is a policy that knows all, and has only the best of the four.
      const auto share = [&](int best, int first, int end) {
        return mean_over_seeds(four, [&](const World& world) {
          World alone = world;
          alone.acceptance = {0.9};
          alone.autoregressive = best == 2;
          alone.block.acceptance = even_and_odd(0.9, 0.9);
          if (alone.autoregressive) alone.block = {};
          return planned_goodput(world, first, end) / best_goodput(alone, first, end);
        });
      };
      EXPECT_GE(share(first_best, 100, 300), 0.95) << requests << " requests, drafter " << first_best;
      EXPECT_GE(share(first_best % 3 + 1, 700, 900), 0.95) << requests << " requests, after drafter " << first_best;
    }
  }
}

TEST(BestPaths, KeepsTheLikeliestPathsAndLaysTheBestChainOutFirst) {
  spec::Chain chain;
  chain.push(10, 0, {{{11}, {12}}});
  chain.push(20, 0, {{{21}}});
  chain.push(30, 0);
  spec::BestPaths paths;
  paths.clear(6);
  const std::vector<std::vector<float>> chances{{0.5F, 0.4F, 0.05F}, {0.6F, 0.3F}, {0.9F}};
  for (int depth = 0; depth < 3; ++depth) paths.add_position(depth, chances[depth], chances[depth], {});
  const auto laid_out = [&](int count) {
    const spec::Tree tree = paths.lay_out(chain, count);
    std::string text;
    for (const auto [token, depth] : tree.drafts()) text += std::string(depth, '>') + std::to_string(token) + ' ';
    return text;
  };
  EXPECT_EQ(laid_out(0), "");
  EXPECT_EQ(laid_out(3), "10 >20 11 ");
  EXPECT_EQ(laid_out(6), "10 >20 >>30 11 >20 >>30 ");
  EXPECT_FLOAT_EQ(paths.cutoff(), 0.4F * 0.6F * 0.9F);
}

class PlannerRound : public testing::Test {
 protected:
  static constexpr int kMtp = 0;
  static constexpr int kLookup = 1;
  struct Guess {
    TokenId token = 1;
    float confidence = 0;  // 0 proposes nothing
  };

  void SetUp() override {
    drafters_.requests = {{.state = states_.data()}};
    drafters_.backlog_of = [this](int drafter, int request) { return drafter == kMtp ? backlogs_[request] : 0; };
    drafters_.measure = [](int drafter, int) {
      return drafter == kMtp ? spec::DraftRunner::Measured{1, 0.1} : spec::DraftRunner::Measured{};
    };
    drafters_.extend = [this](int drafter, int request, spec::Chain& chain) {
      if (drafter == kMtp) return chain.push(mtp_.token, mtp_.confidence);
      const Guess& guess = lookups_[request];
      while (guess.confidence > 0 && chain.size < spec::kMaxDepth) chain.push(guess.token, guess.confidence);
    };
  }

  void set_costs(double per_row, double per_step_row = 0) {
    for (const int rows : {1, 2, 4, 8, 16}) {
      planner_.drafter_costs(kMtp).observe({rows, 1}, 0.1 + per_step_row * (rows - 1));
    }
    for (int rows = 1; rows <= 16; ++rows) planner_.verify_costs().observe({rows, 1}, 1 + per_row * (rows - 1));
  }

  spec::Planner planner_{std::array{spec::DrafterKind::Autoregressive, spec::DrafterKind::ModelFree}};
  std::array<spec::DraftState, 2> states_{planner_.open(), planner_.open()};
  spec::ScriptedDrafters drafters_;
  Guess mtp_{1, 0.9F};
  std::array<Guess, 2> lookups_{};
  std::array<int, 2> backlogs_{};
};

TEST_F(PlannerRound, AlwaysVerifiesADraftThatCannotPay) {
  set_costs(2);
  drafters_.requests[0].always = true;
  mtp_.confidence = 0.01F;
  drafters_.plan(planner_);
  EXPECT_EQ(states_[0].count, 1);
}

TEST_F(PlannerRound, CountsTheBacklogInTheCostOfAStep) {
  set_costs(0.1, 0.3);
  const auto rounds_with_steps = [&](int backlog) {
    backlogs_[0] = backlog;
    int rounds = 0;
    for (int i = 0; i < 20; ++i) {
      drafters_.plan(planner_);
      rounds += states_[0].proposals[kMtp].chain.size > 0 ? 1 : 0;
    }
    return rounds;
  };
  EXPECT_EQ(rounds_with_steps(0), 20);
  EXPECT_LE(rounds_with_steps(14), 2);
}

TEST_F(PlannerRound, StartsAStepBeforePlanningOnlyWhereThatWastesLessThanItHides) {
  set_costs(0.05);
  const auto starts_early = [&](float lookup_confidence, double hideable_seconds) {
    lookups_[0].confidence = lookup_confidence;
    for (int round = 0; round < 100; ++round) drafters_.plan(planner_, {}, hideable_seconds);
    return drafters_.started.front().first == kMtp;
  };
  EXPECT_FALSE(starts_early(0.999F, 0.09));
  EXPECT_TRUE(starts_early(0.999F, 0.11));
  EXPECT_GE(states_[0].proposals[kMtp].paths.nodes().size(), 1);
  EXPECT_TRUE(starts_early(0.05F, 0.01));
  EXPECT_FALSE(starts_early(0.05F, 0));
}

TEST_F(PlannerRound, LetsABacklogThatMayFillUpRideAlongWithAStep) {
  set_costs(0.02);
  drafters_.requests.push_back({.state = &states_[1], .max_drafts = 6});
  states_[1].proposals[kMtp].steps = 10;
  lookups_[1].confidence = 0.999F;
  const auto in_first_step = [&](int backlog) {
    backlogs_[1] = backlog;
    drafters_.plan(planner_);
    return drafters_.started.at(1).second;
  };
  EXPECT_EQ(in_first_step(2), 1);
  EXPECT_EQ(in_first_step(10), 2);
}

TEST_F(PlannerRound, PrefersALongSureLookupToSteps) {
  set_costs(0.05);
  lookups_[0] = {1, 0.99F};
  drafters_.plan(planner_);
  EXPECT_EQ(states_[0].drafter, kLookup);
  EXPECT_EQ(states_[0].count, spec::kMaxDepth);
  EXPECT_LE(states_[0].proposals[kMtp].chain.size, 2);
}

TEST_F(PlannerRound, PrefersStepsToALookupThatTheyContradict) {
  set_costs(0.05);
  lookups_[0] = {2, 0.6F};
  drafters_.plan(planner_);
  EXPECT_EQ(states_[0].drafter, kMtp);
  EXPECT_GE(states_[0].count, 3);
}

}  // namespace
}  // namespace outrider::simulation
