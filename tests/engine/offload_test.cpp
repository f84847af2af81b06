// Whole requests on a GPU whose experts are offloaded.
#include <gmock/gmock.h>

#include <algorithm>
#include <set>
#include <string>

#include "engine/harness.h"
#include "model/test_models.h"

namespace outrider::harness {
namespace {

using testing::Contains;
using testing::HasSubstr;

using Offload = OnDevice;
INSTANTIATE_TEST_SUITE_P(, Offload, testing::Values(DeviceChoice::Cuda), device_label);

TEST_P(Offload, GivesTheSameTextWithAnyCache) {
  const std::vector<Request> requests{greedy(cases()[6].prompt, 72), sampled(cases()[4].prompt, 72, 5),
                                      greedy(random_tokens(600, 1) + cases()[0].prompt, 40)};
  std::vector<Reply> expected;
  {
    Engine whole(kPocket, options());
    EXPECT_EQ(whole.memory_plan().experts.count, 0);
    expected = generate_together(whole, requests);
  }
  std::set<double> shares;
  for (const std::size_t mebibytes : {0, 4, 6, 64}) {
    EngineOptions limited = options();
    limited.expert_cache_bytes = mebibytes << 20;
    limited.cpu_experts = mebibytes != 6;
    Engine engine(kPocket, limited);
    const double share = engine.memory_plan().experts.kept_share();
    SCOPED_TRACE(describe(engine.memory_plan()));
    shares.insert(share);
    engine.set_speculation({DrafterChoice::Off});
    for (std::size_t i = 0; i < requests.size(); ++i)
      EXPECT_EQ(generate(engine, requests[i]).bits(), expected[i].bits());
    const EngineStats stats = engine.stats();
    const double hit_rate =
        static_cast<double>(stats.expert_hits) / static_cast<double>(stats.expert_hits + stats.expert_misses);
    RecordProperty(std::to_string(share), std::to_string(hit_rate));
    EXPECT_TRUE(share == 1 ? stats.expert_misses == 0 : hit_rate > share) << hit_rate;
    // A CPU that was found too slow is tried again within a few such requests.
    const bool cpu_helps = engine.memory_plan().experts.cpu_threads > 0;
    for (int i = 0; i < 20 && cpu_helps && mebibytes == 0 && engine.stats().experts_on_cpu == 0; ++i) {
      EXPECT_EQ(generate(engine, requests[0]).bits(), expected[0].bits());
    }
    if (mebibytes == 0 || !cpu_helps) {
      EXPECT_EQ(engine.stats().experts_on_cpu > 0, cpu_helps);
    }

    for (const SpeculationOptions& setting : {SpeculationOptions{}, SpeculationOptions{.draft_tokens = 5}}) {
      engine.set_speculation(setting);
      engine.clear_prefix_cache();
      const std::vector<Reply> replies = generate_together(engine, requests);
      for (std::size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits());
      if (!setting.draft_tokens) continue;
      const DraftCounts& drafts = replies[0].summary.speculation.total;
      EXPECT_GT(drafts.accepted, 0);
      EXPECT_LT(drafts.accepted, drafts.drafted);
    }
  }
  EXPECT_EQ(shares.size(), 4);
}

void expect_same_bits(const std::vector<Reply>& replies, const std::vector<Reply>& expected) {
  for (std::size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits()) << i;
}

// The block is so small that a long prompt drives experts out, and that two requests cannot both end in it.
void expect_pages_and_experts_to_share(const std::filesystem::path& model, EngineOptions tight, const char* note) {
  tight.context_tokens = 1536;
  const Request long_prompt = greedy(random_tokens(1300, 1) + cases()[0].prompt, 24);
  const Request long_reply = sampled(cases()[4].prompt, 200, 5);
  const std::vector<Request> pair{sampled(random_tokens(630, 2), 260, 1), sampled(random_tokens(630, 3), 260, 2)};
  std::vector<Reply> expected;
  {
    Engine whole(model, {.device = tight.device, .context_tokens = 1536, .token_count = tight.token_count});
    expected = generate_together(whole, {pair[0], pair[1], long_prompt, long_reply});
  }
  Engine engine(model, tight);
  const ExpertPlan& plan = engine.memory_plan().experts;
  SCOPED_TRACE(describe(engine.memory_plan()));
  EXPECT_THAT(engine.notes(), Contains(HasSubstr(note)));
  EXPECT_EQ(engine.stats().experts_kept, plan.kept);
  EXPECT_EQ(generate(engine, long_prompt).bits(), expected[2].bits());
  const std::int64_t fewest = engine.stats().experts_kept;
  EXPECT_LT(fewest, plan.kept);
  EXPECT_GE(fewest, plan.least_kept);

  engine.set_speculation({DrafterChoice::Off});
  EXPECT_EQ(generate(engine, long_reply).bits(), expected[3].bits());
  EXPECT_GT(engine.stats().experts_kept, fewest);
  engine.set_speculation({.draft_tokens = 3});
  const Reply again = generate(engine, long_prompt);
  EXPECT_GE(again.summary.cached_tokens, 1280);
  EXPECT_EQ(again.bits(), expected[2].bits());
  expect_same_bits(generate_together(engine, pair), expected);
  EXPECT_GT(engine.stats().pauses, 0);
  EXPECT_GT(engine.stats().expert_misses, 0);
}

TEST_P(Offload, ExpertsGiveWayToPagesAndComeBack) {
  EngineOptions tight = options();
  for (const std::size_t mebibytes : {0, 12}) {
    tight.shared_block_bytes = mebibytes << 20;
    expect_pages_and_experts_to_share(kPocket, tight, "to leave room for experts");
  }
}

TEST_P(Offload, NothingNeedsToBePinned) {
  EngineOptions tight = options();
  tight.shared_block_bytes = tight.pinned_memory_bytes = 0;
  expect_pages_and_experts_to_share(kPocket, tight, "the embedding is on the GPU");
  tight.cpu_experts = false;
  expect_pages_and_experts_to_share(kPocket, tight, "could be pinned");
}

TEST_P(Offload, ExpertsThatStayOnTheGpuNeedNoCopy) {
  EngineOptions tight = options();
  tight.shared_block_bytes = std::size_t{12} << 20;
  tight.expert_host_bytes = std::size_t{6} << 20;
  expect_pages_and_experts_to_share(kPocket, tight, "stay on the GPU however seldom");
}

TEST_P(Offload, ExpertsCanBeReadFromTheFile) {
  EngineOptions tight = options();
  tight.shared_block_bytes = tight.expert_host_bytes = 0;
  tight.threads = 2;
  expect_pages_and_experts_to_share(kPocket, tight, "read from the model's file");
  expect_pages_and_experts_to_share(pocket_folder(), tight, "file");
}

TEST_P(Offload, BlockDraftsLeaveTheTextAsItIs) {
  const std::vector<Request> requests{greedy(cases()[6].prompt, 48), sampled(cases()[4].prompt, 48, 5),
                                      greedy(cases()[12].prompt, 30)};
  Engine whole(kPocket, options());
  const std::vector<Reply> expected = generate_together(whole, requests);
  for (const std::string kind : {"dflash", "dspark", "dflash2"}) {
    SCOPED_TRACE(kind);
    EngineOptions limited = options();
    limited.expert_cache_bytes = std::size_t{3} << 20;
    limited.draft = "tests/data/drafts/pocket-" + kind;
    limited.speculation = {DrafterChoice::Draft, 7};
    Engine engine(kPocket, limited);
    EXPECT_THAT(engine.drafters(), testing::ElementsAre(kind));
    const std::vector<Reply> replies = generate_together(engine, requests);
    for (std::size_t i = 0; i < requests.size(); ++i) EXPECT_EQ(replies[i].bits(), expected[i].bits());
    const DraftCounts& drafts = replies[0].summary.speculation.total;
    EXPECT_GT(drafts.accepted, 0);
    EXPECT_LT(drafts.accepted, drafts.drafted);
    EXPECT_GT(engine.stats().expert_misses, 0);
    const Reply again = generate(engine, requests[2]);
    EXPECT_GT(again.summary.cached_tokens, 0);
    EXPECT_EQ(again.bits(), expected[2].bits());
  }
}

TEST_P(Offload, SnapshotsFromTheMiddleOfAChunkGiveTheBitsAndDraftsOfAColdRun) {
  EngineOptions cold_options = options();
  cold_options.speculation.draft_tokens = 3;
  EngineOptions limited = cold_options;
  cold_options.prefix_device_bytes = cold_options.prefix_host_bytes = 0;
  Engine cold(kPocket, cold_options);
  limited.expert_cache_bytes = std::size_t{3} << 20;
  const std::vector<TokenId> text = random_tokens(600, 1);
  const std::vector<int> few{260, 330};
  const std::vector<int> more_than_a_chunk_passes{260, 330, 390, 450};
  for (const std::size_t device_mebibytes : {0, 64}) {
    limited.prefix_device_bytes = device_mebibytes << 20;
    Engine engine(kPocket, limited);
    for (const auto& [points, shared] : {std::pair{few, 256},
                                         {few, 320},
                                         {few, 576},
                                         {more_than_a_chunk_passes, 448},
                                         {more_than_a_chunk_passes, 576}}) {
      engine.clear_prefix_cache();
      Request first = greedy(text, 4);
      first.branch_points = points;
      EXPECT_EQ(generate(engine, first).bits(), generate(cold, first).bits());
      const Request next = greedy(std::vector(text.begin(), text.begin() + shared) + cases()[0].prompt, 24);
      const Reply reply = generate(engine, next);
      const Reply expected = generate(cold, next);
      EXPECT_EQ(reply.summary.cached_tokens, shared);
      EXPECT_EQ(reply.bits(), expected.bits());
      EXPECT_EQ(reply.summary.speculation.total.accepted, expected.summary.speculation.total.accepted);
    }
  }
}

}  // namespace
}  // namespace outrider::harness
