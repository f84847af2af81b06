// A GPU that shares the host's memory, as a GB10 and a Jetson do. Any card can stand in for one.
#include <gmock/gmock.h>

#include <cstddef>
#include <string>
#include <vector>

#include "cards.h"
#include "engine/harness.h"
#include "engine/startup/memory_plan.h"
#include "ops/device.h"

namespace outrider::harness {
namespace {

using testing::Contains;
using testing::HasSubstr;

constexpr std::size_t kMebibyte = 1 << 20;
constexpr std::size_t kGibibyte = 1 << 30;

// The sizes of the 35B.
MemoryFacts machine_with(std::size_t available) {
  return {.device = "the GB10",
          .available = available,
          .host_total = 120 * kGibibyte,
          .driver = 400 * kMebibyte,
          .page = 1408 << 10,
          .state = 100 * kMebibyte,
          .pending = 36 * kMebibyte,
          .snapshot = 62 * kMebibyte,
          .model_context = 262144};
}

std::size_t in_all(const MemoryPlan& plan) {
  return plan.cache + plan.request_states + plan.prefix_device + plan.prefix_host;
}

TEST(IntegratedGpuPlan, CountsBothSidesAgainstOneMemory) {
  for (std::size_t available = 120 * kMebibyte; available < 120 * kGibibyte; available += available / 7) {
    std::vector<std::string> notes;
    const MemoryPlan plan = plan_memory(machine_with(available), {}, notes);
    EXPECT_LE(in_all(plan), available);
    EXPECT_EQ(plan.prefix_device, 0);
  }
}

TEST(IntegratedGpuPlan, GivesTheWholeContextAndLeavesMuchOfALargeMachine) {
  std::vector<std::string> notes;
  const MemoryPlan plan = plan_memory(machine_with(88 * kGibibyte), {}, notes);
  EXPECT_EQ(plan.context_tokens, 262144);
  EXPECT_GT(plan.host_snapshots, 0);
  EXPECT_LT(in_all(plan), 50 * kGibibyte);
}

TEST(IntegratedGpuPlan, DoesNotSuggestTheCpuWhichHasTheSameMemory) {
  MemoryFacts facts = machine_with(10 * kGibibyte);
  facts.weights = 20 * kGibibyte;
  EXPECT_THAT(explain_refusal(facts, {}), testing::Not(HasSubstr("--device cpu")));
  EXPECT_THAT(explain_refusal(facts, {.gpu_memory_bytes = 10 * kGibibyte}), HasSubstr("within the limit given"));
}

using IntegratedGpu = OnDevice;
INSTANTIATE_TEST_SUITE_P(, IntegratedGpu, testing::Values(DeviceChoice::Cuda), device_label);

TEST_P(IntegratedGpu, OffloadsNothingAndGivesTheSameText) {
  const Request request = greedy(cases()[6].prompt + random_tokens(200, 1), 24);
  const Reply expected = [&] {
    Engine engine(kPocket, options());
    return generate(engine, request);
  }();
  ScopedStandIn card;
  card->integrated = true;
  EngineOptions asked = options();
  asked.expert_cache_bytes = 0;
  Engine engine(kPocket, asked);
  EXPECT_TRUE(engine.on_gpu());
  EXPECT_EQ(engine.memory_plan().experts.on_host, 0);
  EXPECT_EQ(engine.memory_plan().prefix_device, 0);
  EXPECT_THAT(engine.notes(), Contains(HasSubstr("--expert-cache-mb has no effect")));
  EXPECT_EQ(generate(engine, request).bits(), expected.bits());
  const Reply again = generate(engine, request);
  EXPECT_EQ(again.bits(), expected.bits());
  EXPECT_GT(again.summary.cached_tokens, 0);
}

TEST_P(IntegratedGpu, HeedsALimitOnItsMemory) {
  ScopedStandIn card;
  card->integrated = true;
  EngineOptions asked = options();
  asked.gpu_memory_bytes = 100 * kMebibyte;
  EXPECT_THAT([&] { const Engine engine(kPocket, asked); },
              testing::ThrowsMessage<ops::OutOfMemory>(HasSubstr("within the limit given")));
}

}  // namespace
}  // namespace outrider::harness
