// Dense models that are larger than the GPU.
#include <gmock/gmock.h>

#include "engine/harness.h"
#include "engine/memory/request_memory.h"
#include "engine/startup/loaded_model.h"
#include "engine/startup/streaming_plan.h"
#include "model/test_models.h"

namespace outrider::harness {
namespace {

using testing::Contains;
using testing::HasSubstr;

constexpr std::size_t kMebibyte = std::size_t{1} << 20;
constexpr std::size_t kGibibyte = kMebibyte << 10;

// These are about the 27B's sizes, on a card of 12 GiB.
class StreamingPlans : public testing::Test {
 protected:
  StreamingPlans() {
    std::vector<StreamPlan::Entry> entries;
    for (int role = 0; role < 4; ++role) {
      for (const int layer : spread_layers(64)) entries.push_back({layer, 52 * kMebibyte});
    }
    matrices_ = StreamPlan(entries);
  }

  std::size_t plan() { return plan_streaming(facts_, matrices_, options_, notes_); }

  StreamPlan matrices_;
  MemoryFacts facts_{.device = "a card",
                     .own_memory = true,
                     .available = 9 * kGibibyte,
                     .host_total = 32 * kGibibyte,
                     .host_free = 28 * kGibibyte,
                     .page = 4 * kMebibyte,
                     .state = 160 * kMebibyte,
                     .model_context = 262'144};
  EngineOptions options_{.max_requests = 2};
  std::vector<std::string> notes_;
};

TEST_F(StreamingPlans, GiveTheMatricesAllThatTheRequestsLeave) {
  EXPECT_NEAR(plan(), facts_.available - 2 * facts_.state, 64 * kMebibyte);
  EXPECT_EQ(options_.context_tokens, 65'536);
  EXPECT_EQ(options_.cache_tokens, 65'536);
  EXPECT_THAT(notes_, Contains(HasSubstr("--ctx sets it")));
}

TEST_F(StreamingPlans, ShortenTheContextToWhatTheHostCanTakeIn) {
  facts_.host_free = 8 * kGibibyte;
  const std::size_t block = plan();
  EXPECT_THAT(options_.context_tokens, testing::Optional(testing::AllOf(testing::Gt(16'384), testing::Lt(40'000))));
  const std::size_t pages = pages_for(options_.cache_tokens.value()) * facts_.page;
  EXPECT_LE(matrices_.levels()[matrices_.first_within(block - pages)].streamed_bytes, 13 * kGibibyte / 2);
}

TEST_F(StreamingPlans, RefuseWhatNeitherMemoryHolds) {
  options_.context_tokens = 262'144;
  EXPECT_THAT([&] { plan(); }, testing::ThrowsMessage<ops::OutOfMemory>(HasSubstr("see --ctx")));
  options_.context_tokens = 4096;
  facts_.host_free = 4 * kGibibyte;
  EXPECT_THAT([&] { plan(); }, testing::ThrowsMessage<ops::OutOfMemory>(HasSubstr("the host has only 2.5 GiB")));
}

using Streaming = OnDevice;
INSTANTIATE_TEST_SUITE_P(, Streaming, testing::Values(DeviceChoice::Cuda), device_label);

TEST_P(Streaming, GivesTheSameTextAsMatricesGiveWayAndComeBack) {
  const TemporaryFolder folder;
  const std::filesystem::path model =
      as_gguf({.name = "streamed", .layers = 8, .feed_forward = 1024, .mtp = true}).write(folder.path());
  const auto prompt = [](int length, int seed) {
    std::vector<TokenId> tokens = random_tokens(length, seed);
    for (TokenId& token : tokens) token %= 200;
    return tokens;
  };
  const std::vector<Request> requests{greedy(prompt(20, 1), 30), greedy(prompt(900, 2), 24),
                                      sampled(prompt(30, 3), 300, 5), sampled(prompt(400, 4), 60, 6)};
  EngineOptions tight{.device = GetParam(), .context_tokens = 1024};
  std::vector<Reply> expected;
  {
    Engine whole(model, tight);
    EXPECT_EQ(whole.memory_plan().streaming.block, 0);
    expected = generate_together(whole, requests);
  }
  tight.shared_block_bytes = kGibibyte;
  const StreamingPlan ample = Engine(model, tight).memory_plan().streaming;
  EXPECT_EQ(ample.most, 0);

  const Checkpoint checkpoint(model);
  std::vector<std::string> notes;
  const StreamPlan matrices = Model::sizes(checkpoint, *open_device(tight, notes), {.stream = true}).streamed;
  const std::size_t all = matrices.levels().front().held;
  for (const std::size_t block : {all + kMebibyte / 2, all * 3 / 4, std::size_t{0}}) {
    tight.shared_block_bytes = block;
    if (block == 0) tight.pinned_memory_bytes = 0;
    Engine engine(model, tight);
    const StreamingPlan& plan = engine.memory_plan().streaming;
    SCOPED_TRACE(describe(engine.memory_plan()));
    EXPECT_EQ(plan.least == 0, block > all);
    EXPECT_GT(plan.most, plan.least);
    EXPECT_EQ(plan.pinned < plan.on_host, block == 0);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      EXPECT_EQ(generate(engine, requests[i]).bits(), expected[i].bits()) << i;
    }
    engine.set_speculation({.draft_tokens = 7});
    const std::vector<Reply> replies = generate_together(engine, requests);
    for (std::size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits()) << i;
    const DraftCounts& drafts = replies[2].summary.speculation.total;
    EXPECT_GT(drafts.accepted, 0);
    EXPECT_LT(drafts.accepted, drafts.drafted);
  }
}

}  // namespace
}  // namespace outrider::harness
