// A wrong drafter leaves the text right, so these tests count rounds.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>

#include "engine/harness.h"
#include "model/test_models.h"

namespace outrider::harness {
namespace {

using testing::HasSubstr;

using Speculation = OnDevice;
OUTRIDER_ON_EACH_DEVICE(Speculation);

struct Score {
  int same_texts = 0;
  int rounds = 0;
  int tokens = 0;
};

Score run_cases(Engine& engine, const std::vector<Case>& all = cases()) {
  Score score;
  for (const Case& one : all) {
    Request request = greedy(one.prompt, 96);
    request.stop_tokens = {end_of_turn()};
    const Reply reply = generate(engine, request);
    std::vector<TokenId> ids = reply.ids();
    if (reply.summary.reason == FinishReason::Stop) ids.pop_back();
    score.same_texts += tokenizer().decode(ids) == one.text ? 1 : 0;
    score.rounds += reply.summary.speculation.rounds;
    score.tokens += reply.summary.generated_tokens - 1;
  }
  std::cout << score.same_texts << " texts as given, " << score.tokens << " tokens in " << score.rounds << " rounds\n";
  return score;
}

TEST_P(Speculation, GivesTheTextsAndRoundsOfTransformers) {
  const std::vector<Case> expected = read_cases("tests/data/pocket/folder_cases.json");
  EngineOptions three = options();
  three.speculation = {DrafterChoice::Mtp, 3};
  Engine engine(pocket_folder(), three);
  int expected_rounds = 0;
  for (const Case& one : expected) expected_rounds += one.rounds_at_depth_3;
  const Score score = run_cases(engine, expected);
  EXPECT_GE(score.same_texts, 13);
  EXPECT_NEAR(score.rounds, expected_rounds, 0.03 * expected_rounds);
}

TEST_P(Speculation, GivesThoseOfTransformersWithResidualStreams) {
  const std::vector<Case> expected = read_cases(std::string(kPocketQwen4) + "/cases.json");
  Engine engine(kPocketQwen4, options());
  for (const auto& [depth, rounds] : {std::pair{3, &Case::rounds_at_depth_3}, {7, &Case::rounds_at_depth_7}}) {
    engine.set_speculation({DrafterChoice::Mtp, depth});
    int expected_rounds = 0;
    for (const Case& one : expected) expected_rounds += one.*rounds;
    const Score score = run_cases(engine, expected);
    EXPECT_GE(score.same_texts, 13);
    EXPECT_NEAR(score.rounds, expected_rounds, 0.03 * expected_rounds);
    EXPECT_GT(score.tokens, 1.5 * score.rounds);
    EXPECT_LT(score.tokens, depth * score.rounds + score.rounds);
  }
}

// Unquantised, the right MTP layer gives 3.16 tokens a round, and the mildest known mistake 2.82.
TEST_P(Speculation, DraftsWellFromTheQuantisedFile) {
  EngineOptions three = options();
  three.speculation = {DrafterChoice::Mtp, 3};
  Engine engine(kPocket, three);
  const Score score = run_cases(engine);
  EXPECT_GE(score.same_texts, 5);
  EXPECT_GT(score.tokens, 2.9 * score.rounds);
}

TEST_P(Speculation, DraftsAsWellAfterRoundsWithoutDrafts) {
  Engine engine(kPocket, options());
  const auto accepted_after = [&](int first_depth) {
    constexpr std::size_t kSwitchAt = 36;
    engine.set_speculation({.ladder = {{1, first_depth}}});
    Pending pending(engine, greedy(cases()[6].prompt, 74), [&](RequestId, const Reply& reply) {
      if (reply.tokens.size() >= kSwitchAt) engine.set_speculation({.draft_tokens = 3});
    });
    const Reply& reply = pending.wait();
    return std::ranges::count(std::span(reply.tokens).subspan(kSwitchAt + 4), true, &GeneratedToken::drafted);
  };
  const auto drafting_all_along = accepted_after(3);
  EXPECT_GT(drafting_all_along, 18);
  EXPECT_NEAR(accepted_after(0), drafting_all_along, 2);
}

TEST_P(Speculation, RunnersUpAreOftenRight) {
  Engine engine(kPocket, options());
  const auto run = [&](std::optional<int> nodes) {
    engine.set_speculation({.drafters = DrafterChoice::Mtp, .draft_tokens = 1, .tree_nodes = nodes});
    DraftCounts first;
    for (const int i : {1, 4, 7, 9, 10, 11}) {
      const SpeculationReport report = generate(engine, sampled(cases()[i].prompt, 96, i)).summary.speculation;
      EXPECT_EQ(report.by_position.size(), 1);
      EXPECT_LE(report.total.drafted, nodes.value_or(1) * report.rounds);
      first.drafted += report.rounds;
      first.accepted += report.total.accepted;
    }
    return static_cast<double>(first.accepted) / static_cast<double>(first.drafted);
  };
  const double chain = run({});
  const double tree = run(4);
  std::cout << "accepted a round: " << chain << " of one draft, " << tree << " of four\n";
  EXPECT_GT(tree, chain + 0.1);
}

TEST_P(Speculation, PredictsAcceptanceInEveryDecile) {
  EngineOptions deep = options();
  deep.speculation = {.drafters = DrafterChoice::Mtp, .draft_tokens = 2, .tree_nodes = 3};
  Engine engine(kPocket, deep);
  for (int i = 0; i < (engine.on_gpu() ? 400 : 48); ++i) {
    generate(engine, sampled(cases()[std::array{1, 4, 7, 9, 10, 11}[i % 6]].prompt, 96, i));
  }
  int checked = 0;
  const EngineStats stats = engine.stats();
  for (const spec::Decile& decile : stats.calibration) {
    if (decile.drafts < 30) continue;
    const auto drafts = static_cast<double>(decile.drafts);
    const double predicted = decile.predicted / drafts;
    const double observed = static_cast<double>(decile.accepted) / drafts;
    std::cout << drafts << " drafts: predicted " << predicted << ", observed " << observed << '\n';
    // A small decile is allowed its sampling error.
    EXPECT_NEAR(observed, predicted, std::max(0.05, 3 * std::sqrt(predicted * (1 - predicted) / drafts)));
    ++checked;
  }
  EXPECT_GE(checked, 9);
}

TEST_P(Speculation, LookupCopiesCodeInFewRounds) {
  EngineOptions lookup = options();
  lookup.speculation = {DrafterChoice::Lookup, 15};
  Engine engine(kPocket, lookup);
  EXPECT_THAT(engine.drafters(), testing::ElementsAre("lookup"));
  const SpeculationReport report = generate(engine, greedy(cases()[3].prompt, 60)).summary.speculation;
  EXPECT_LT(report.rounds, 30);
  ASSERT_EQ(report.by_drafter.size(), 1);
  EXPECT_EQ(report.by_drafter[0].first, "lookup");
  EXPECT_THROW(engine.set_speculation({DrafterChoice::Mtp}), std::invalid_argument);
}

TEST_P(Speculation, ReportsItsCountsAndSaysWhyNothingWasDrafted) {
  Engine engine(kPocket, options());
  const auto report = [&](const SpeculationOptions& setting, SpeculationMode mode, int max_tokens = 12) {
    engine.set_speculation(setting);
    Request request = greedy(cases()[0].prompt, max_tokens);
    request.speculation = mode;
    return generate(engine, request).summary.speculation;
  };
  const SpeculationReport fixed = report({.draft_tokens = 2}, SpeculationMode::Auto, 40);
  EXPECT_EQ(fixed.reason, "");
  EXPECT_EQ(fixed.rounds + fixed.total.accepted, 39);
  ASSERT_EQ(fixed.by_position.size(), 2);
  EXPECT_EQ(fixed.by_position[0].accepted + fixed.by_position[1].accepted, fixed.total.accepted);
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.rounds, fixed.rounds);
  EXPECT_EQ(stats.generated_tokens, 40);
  EXPECT_EQ(stats.by_drafter[0].second.drafted, fixed.total.drafted);
  EXPECT_EQ(stats.rounds_by_depth[1] + 2 * stats.rounds_by_depth[2], fixed.total.drafted);

  EXPECT_THAT(report({}, SpeculationMode::Never).reason, HasSubstr("asked for no speculation"));
  EXPECT_THAT(report({DrafterChoice::Off}, SpeculationMode::Always).reason, HasSubstr("turned off"));
  EXPECT_THAT(report({}, SpeculationMode::Auto, 2).reason, HasSubstr("ended before"));
  EXPECT_THAT(report({DrafterChoice::Lookup}, SpeculationMode::Auto, 3).reason, HasSubstr("found nothing"));
  const SpeculationOptions no_drafts{.ladder = {{1, 0}}};
  EXPECT_THAT(report(no_drafts, SpeculationMode::Auto).reason, HasSubstr("ladder"));
  EXPECT_GT(report(no_drafts, SpeculationMode::Always).total.accepted, 0);
}

}  // namespace
}  // namespace outrider::harness
