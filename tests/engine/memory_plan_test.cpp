#include "engine/startup/memory_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "engine/startup/limit_notes.h"
#include "engine/startup/offload_plan.h"
#include "engine/startup/shared_block.h"
#include "ops/device.h"

namespace outrider {
namespace {

using testing::Contains;
using testing::HasSubstr;

constexpr std::size_t kMebibyte = 1 << 20;
constexpr std::size_t kGibibyte = 1 << 30;

// The sizes of the 35B.
MemoryFacts card_with(std::size_t available) {
  return {.device = "the card",
          .own_memory = true,
          .available = available,
          .host_total = 64 * kGibibyte,
          .host_free = 60 * kGibibyte,
          .page = 1408 << 10,
          .state = 100 * kMebibyte,
          .pending = 36 * kMebibyte,
          .snapshot = 62 * kMebibyte,
          .model_context = 262144};
}

std::size_t on_device(const MemoryPlan& plan) { return plan.cache + plan.request_states + plan.prefix_device; }

TEST(MemoryPlan, TakesOnlyWhatOneRequestCanUse) {
  std::vector<std::string> notes;
  const MemoryPlan plan = plan_memory(card_with(55 * kGibibyte), {.context_tokens = 32768, .max_requests = 1}, notes);
  EXPECT_EQ(plan.cache_tokens, 32768);
  EXPECT_LT(on_device(plan), kGibibyte);
  EXPECT_THAT(notes, testing::IsEmpty());
}

TEST(MemoryPlan, StaysWithinWhatIsAvailable) {
  for (std::size_t available = 120 * kMebibyte; available < 200 * kGibibyte; available += available / 7) {
    std::vector<std::string> notes;
    const MemoryPlan plan = plan_memory(card_with(available), {}, notes);
    EXPECT_LE(on_device(plan), available);
    EXPECT_GE(plan.cache_tokens, plan.context_tokens);
    EXPECT_EQ(plan.context_tokens < 262144, testing::Value(notes, Contains(HasSubstr("the context is"))));
    EXPECT_EQ(plan.max_requests < 64, testing::Value(notes, Contains(HasSubstr("run at once"))));
  }
}

TEST(MemoryPlan, OnlyTheTightestRankNotesALimit) {
  std::vector<std::string> tight_notes;
  const MemoryFacts tight = card_with(kGibibyte);
  const MemoryPlan common = plan_memory(tight, {}, tight_notes);
  withdraw_looser_limits(tight, {}, common, common, tight_notes);
  EXPECT_THAT(tight_notes, testing::ElementsAre(HasSubstr("the context is"), HasSubstr("run at once")));

  const MemoryFacts roomy = card_with(6 * kGibibyte);
  for (const bool offloads : {false, true}) {
    std::vector<std::string> notes{"speculation is off, as asked"};
    const EngineOptions options =
        offloads ? sparing_options(roomy, {}, "experts", kRequestsBesideExperts, notes) : EngineOptions();
    const MemoryPlan own = plan_memory(roomy, options, notes);
    ASSERT_EQ(notes.size(), 3);
    withdraw_looser_limits(roomy, options, own, common, notes);
    EXPECT_THAT(notes, testing::ElementsAre(HasSubstr("speculation is off")));
  }
}

TEST(MemoryPlan, ACrowdTakesOnlyWhatTheCacheCanSpare) {
  std::vector<std::string> notes;
  const MemoryPlan crowd = plan_memory(card_with(64 * kGibibyte), {}, notes);
  EXPECT_EQ(crowd.max_requests, 256);
  EXPECT_EQ(crowd.request_states, (64 * 100 + 192 * 73) * kMebibyte);
  const MemoryPlan usual = plan_memory(card_with(24 * kGibibyte), {.max_requests = 64}, notes);
  const MemoryPlan plan = plan_memory(card_with(24 * kGibibyte), {}, notes);
  EXPECT_EQ(plan.context_tokens, usual.context_tokens);
  EXPECT_GT(plan.cache_tokens, 0.97 * usual.cache_tokens);
  EXPECT_EQ(plan_memory(card_with(24 * kGibibyte), {.max_requests = 120}, notes).max_requests, 120);
  EXPECT_THAT(notes, testing::IsEmpty());
}

TEST(MemoryPlan, RefusesSizesThatDoNotFit) {
  std::vector<std::string> notes;
  EXPECT_THAT([&] { plan_memory(card_with(kGibibyte), {.context_tokens = 262144}, notes); },
              testing::ThrowsMessage<ops::OutOfMemory>(
                  HasSubstr("needs 5.6 GiB beside the model, but the card has only 1.0 GiB")));
  EXPECT_THROW(plan_memory(card_with(kGibibyte), {.prefix_device_bytes = kGibibyte}, notes), ops::OutOfMemory);
}

constexpr ops::ExpertSizes kExperts{.least = 600 * kMebibyte, .most = 19 * kGibibyte};

TEST(MemoryPlan, BesideExpertsRequestsGetWhatWasSetAsideForThem) {
  for (const EngineOptions& given :
       {EngineOptions{}, {.context_tokens = 100'000, .max_requests = 16, .prefix_device_bytes = kGibibyte}}) {
    for (const bool fixed_cache : {false, true}) {
      std::vector<std::string> notes;
      MemoryFacts facts = card_with(9 * kGibibyte);
      if (fixed_cache) facts.page /= 2;  // one of two ranks
      EngineOptions options = sparing_options(facts, given, "experts", kRequestsBesideExperts, notes);
      const ops::ExpertBudget budget = plan_experts(facts, kExperts, fixed_cache, options, notes);
      facts.available += budget.pages - budget.block;
      facts.experts.count = 256;
      const MemoryPlan plan = plan_memory(facts, options, notes);
      EXPECT_EQ(plan.context_tokens, given.context_tokens.value_or(fixed_cache ? kAmpleContext : 262'144));
      EXPECT_EQ(plan.max_requests, given.context_tokens ? 16 : 4);
      EXPECT_EQ(budget.pages, fixed_cache ? 0 : plan.cache);
      EXPECT_LE(facts.available - on_device(plan), 64 * kMebibyte + kExperts.most / 512);
    }
  }
}

TEST(MemoryPlan, ExpertsGiveWayForAnAmpleContext) {
  const auto context_with = [](std::size_t mebibytes) {
    std::vector<std::string> notes;
    const MemoryFacts facts = card_with(mebibytes * kMebibyte);
    EngineOptions options = sparing_options(facts, {}, "experts", kRequestsBesideExperts, notes);
    const ops::ExpertBudget budget = plan_experts(facts, kExperts, false, options, notes);
    EXPECT_GE(budget.block, budget.pages + kExperts.least);
    EXPECT_THAT(notes, Contains(HasSubstr("--ctx sets it")));
    return options.context_tokens.value_or(0);
  };
  EXPECT_GT(context_with(6000), kAmpleContext);
  EXPECT_EQ(context_with(3800), kAmpleContext);
  EXPECT_GT(context_with(2000), 50'000);
  // The whole model stays on the GPU only if that leaves such a context.
  std::vector<std::string> notes;
  const std::size_t enough = resident_memory(card_with(0), {}) + kMebibyte;
  EXPECT_EQ(plan_memory(card_with(enough), {}, notes).context_tokens, kAmpleContext);
  EngineOptions too_long{.context_tokens = 262'144};
  EXPECT_THROW(plan_experts(card_with(enough), kExperts, false, too_long, notes), ops::OutOfMemory);
}

TEST(MemoryPlan, TheContextLeavesASmallHostRoomForItsExperts) {
  const auto plan_with = [](std::size_t host_gibibytes) {
    std::vector<std::string> notes;
    MemoryFacts facts = card_with(11'800 * kMebibyte);
    facts.host_free = host_gibibytes * kGibibyte;
    EngineOptions options = sparing_options(facts, {}, "experts", kRequestsBesideExperts, notes);
    const ops::ExpertBudget budget = plan_experts(facts, kExperts, false, options, notes);
    const bool fits = kExperts.most + kExperts.least + budget.pages <= budget.block + budget.most_host;
    return std::pair(options.context_tokens.value_or(0), fits);
  };
  EXPECT_EQ(plan_with(30), std::pair(262'144, true));
  EXPECT_THAT(plan_with(16), testing::Pair(testing::AllOf(testing::Gt(kAmpleContext), testing::Lt(200'000)), true));
  EXPECT_EQ(plan_with(14), std::pair(kAmpleContext, true));
  EXPECT_EQ(plan_with(8), std::pair(262'144, false));
}

TEST(MemoryPlan, LeavesTheGpuRoomForThePageTablesOfPinnedExperts) {
  constexpr ops::ExpertSizes kMany{.least = kGibibyte, .most = 52 * kGibibyte};
  std::vector<std::string> notes;
  const MemoryFacts facts = card_with(6 * kGibibyte);
  EngineOptions options{.max_requests = 1};
  const std::size_t left = facts.available - facts.state - plan_experts(facts, kMany, false, options, notes).block;
  EXPECT_GT(left, kMany.most / 512 + 32 * kMebibyte);
  EXPECT_LT(left, 200 * kMebibyte);
}

TEST(MemoryPlan, BesideExpertsAnyGivenNumberOfRequestsIsKept) {
  for (const int requests : {1, kMaxRequests - 1, kMaxRequests}) {
    std::vector<std::string> notes;
    EXPECT_EQ(sparing_options(card_with(8 * kGibibyte), {.max_requests = requests}, "experts", 1, notes).max_requests,
              requests);
    EXPECT_THAT(notes, testing::Not(testing::Contains(HasSubstr("--max-requests"))));
  }
}

TEST(MemoryPlan, ARefusalSaysWhatWouldFit) {
  MemoryFacts facts = card_with(12 * kGibibyte);
  facts.weights = 16 * kGibibyte;
  EXPECT_THAT(
      explain_refusal(facts, {}),
      testing::EndsWith("with 4.1 GiB more memory, or with a file that is 4.1 GiB smaller, or with --device cpu"));
  facts.weights = 11 * kGibibyte;
  EXPECT_THAT(explain_refusal(facts, {.context_tokens = 262144}), HasSubstr("--ctx 43008,"));
  EXPECT_LE(facts.weights + least_memory(facts, {.context_tokens = 43008}), facts.available);
}

}  // namespace
}  // namespace outrider
