// Several ranks, as threads of this process, give the engine the bits of one device.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "engine/harness.h"
#include "engine/ranks/rank_memory.h"
#include "engine/ranks/team.h"
#include "formats/mapped_file.h"
#include "model/fourfold.h"
#include "model/test_models.h"
#include "model/test_towers.h"
#include "ops/cpu/open.h"
#include "vision/image.h"

namespace outrider::harness {
namespace {

using testing::Contains;
using testing::HasSubstr;

// On a GPU, all the ranks share the one card.
std::vector<RankOptions> every_split(int count) {
  const std::vector<int> devices(count);
  return {{.devices = devices},
          {.devices = devices, .tensor_parallel = count},
          {.devices = devices, .expert_parallel = true}};
}

class Ranks : public OnDevice {
 protected:
  using Script = std::function<std::vector<Reply>(Engine&)>;

  static EngineOptions small() {
    EngineOptions all = options();
    all.max_requests = 4;
    all.speculation = {.draft_tokens = 3, .tree_nodes = 6};
    return all;
  }

  static void expect_same(const std::filesystem::path& model, EngineOptions all, const std::vector<RankOptions>& splits,
                          const Script& script) {
    Engine alone(model, all);
    const std::vector<Reply> expected = script(alone);
    for (const RankOptions& split : splits) {
      SCOPED_TRACE(testing::Message() << split.devices.size() << " ranks, split " << &split - splits.data());
      all.ranks = split;
      Engine engine(model, all);
      ASSERT_THAT(engine.notes(), Contains(HasSubstr("rank 1 of")));
      const std::vector<Reply> replies = script(engine);
      DraftCounts drafts;
      for (std::size_t i = 0; i < expected.size(); ++i) {
        ASSERT_FALSE(expected[i].tokens.empty()) << expected[i].summary.error;
        EXPECT_EQ(replies[i].bits(), expected[i].bits()) << i << replies[i].summary.error;
        EXPECT_EQ(Reply{.tokens = replies[i].prompt_scores}.bits(), Reply{.tokens = expected[i].prompt_scores}.bits());
        drafts.drafted += replies[i].summary.speculation.total.drafted;
        drafts.accepted += replies[i].summary.speculation.total.accepted;
      }
      EXPECT_GT(drafts.accepted, 0);
      EXPECT_LT(drafts.accepted, drafts.drafted);
    }
  }

  // A prompt of several pieces, and then a batch that resumes from it, with penalties and a scored prompt.
  static std::vector<Reply> converse(Engine& engine) {
    const auto asking = [](int length, int seed) {
      Request request = sampled(random_tokens(length, 1), 16, seed);
      for (TokenId& token : request.prompt) token %= 190;
      request.sampling = {.temperature = 2, .seed = static_cast<std::uint64_t>(seed)};
      return request;
    };
    const int length = engine.on_gpu() ? 900 : 200;
    const Reply first = generate(engine, asking(length, 1));
    std::vector<Request> batch{asking(length + 70, 2), asking(length + 3, 3), asking(90, 4)};
    batch[1].sampling.repetition_penalty = 1.3F;
    batch[2].score_prompt = true;
    std::vector<Reply> replies = generate_together(engine, batch);
    EXPECT_EQ(replies[0].summary.cached_tokens, length / 64 * 64);
    replies.push_back(first);
    return replies;
  }

  static void expect_same(const TestModel& model, const std::vector<RankOptions>& splits) {
    TemporaryFolder folder;
    EngineOptions all = small();
    all.token_count = 0;
    expect_same(as_folder(model).write(folder.path() / "model"), all, splits, converse);
  }
};
OUTRIDER_ON_EACH_DEVICE(Ranks);

// Most of these ranks have no attention layer, and one has no recurrent layer.
TEST_P(Ranks, FourGiveTheBitsOfOne) {
  TestModel model = fourfold_model();
  model.vocabulary = 256;
  expect_same(model, every_split(4));
}

TEST_P(Ranks, KeepTheNgramsAndStreamsOfQwen4) { expect_same(test_model("qwen4"), every_split(2)); }

TEST_P(Ranks, KeepABlockDraft) {
  EngineOptions all = small();
  all.draft = "tests/data/drafts/pocket-dflash2";
  all.speculation.drafters = DrafterChoice::Draft;
  expect_same(kPocket, all, every_split(2), [](Engine& engine) {
    return generate_together(engine, {greedy(cases()[0].prompt, 24), sampled(cases()[4].prompt, 24, 1)});
  });
}

// Three ranks split the pocket model unevenly, so their pages and states differ in size.
std::vector<RankOptions> uneven_and_even() { return {every_split(3)[0], every_split(2)[1]}; }

TEST_P(Ranks, PauseRequestsAndBringThemBack) {
  EngineOptions all = small();
  all.context_tokens = 192;
  all.cache_tokens = 320;
  expect_same(kPocket, all, uneven_and_even(), [](Engine& engine) {
    const auto asking = [](int seed) { return sampled(random_tokens(40, seed), 100, seed); };
    std::vector<Reply> replies = generate_together(engine, {asking(1), asking(2), asking(3)});
    EXPECT_GT(engine.stats().pauses, 0);
    return replies;
  });
}

TEST_P(Ranks, ResumeFromHostMemory) {
  EngineOptions all = small();
  all.context_tokens = 320;
  all.cache_tokens = 384;
  all.prefix_device_bytes = 2 << 20;
  all.prefix_host_bytes = 64 << 20;
  expect_same(kPocket, all, uneven_and_even(), [](Engine& engine) {
    // There are more of them than the device has pages or rooms for.
    for (int seed = 0; seed < 6; ++seed) generate(engine, greedy(random_tokens(260, seed), 1));
    const Reply again = generate(engine, sampled(random_tokens(262, 0), 40, 1));
    EXPECT_EQ(again.summary.cached_tokens, 256);
    return std::vector{again};
  });
}

TEST_P(Ranks, MayEachLeaveExpertsInHostMemory) {
  if (GetParam() != DeviceChoice::Cuda) GTEST_SKIP() << "only a GPU offloads experts";
  EngineOptions all = small();
  all.expert_cache_bytes = 1 << 20;
  expect_same(kPocket, all, uneven_and_even(), [](Engine& engine) {
    EXPECT_GT(engine.memory_plan().experts.count, 0);
    return generate_together(engine, {greedy(cases()[0].prompt, 24), sampled(cases()[4].prompt, 24, 1)});
  });
}

TEST_P(Ranks, SeeTheLeadersImages) {
  TemporaryFolder folder;
  EngineOptions all = small();
  all.mmproj = as_mmproj(test_tower("tiny")).write(folder.path());
  all.image_max_tokens = 256;
  expect_same(kPocket, all, uneven_and_even(), [](Engine& engine) {
    Request request = sampled(random_tokens(70, 1), 24, 7);
    for (const std::string name : {"wide", "tall"}) {
      const std::string file(MappedFile("tests/data/images/" + name + ".png").text());
      request.images.push_back({static_cast<int>(request.prompt.size()), engine.image_reader()->read(file, name)});
      request.prompt.insert(request.prompt.end(), request.images.back().image->tokens(), 199);
      request.prompt = request.prompt + cases()[0].prompt;
    }
    return std::vector{generate(engine, request), generate(engine, request)};
  });
}

// The second follower's heart beats, but it never begins the step.
TEST(Team, NamesTheRankThatIsBehindWhenAStepDoesNotEnd) {
  constexpr std::chrono::seconds kTimeout{2};
  ranks::Team leader(0, 3, kTimeout);
  std::array<ranks::Team, 2> followers{ranks::Team(1, 3, kTimeout), ranks::Team(2, 3, kTimeout)};
  for (ranks::Team& follower : followers) {
    auto [ours, theirs] = ranks::Socket::pair();
    leader.add(follower.rank(), "", std::move(ours));
    follower.add(0, "", std::move(theirs));
  }
  leader.end_warm_up();
  leader.count_step();
  followers[0].count_step();
  const ranks::Team::Busy busy(leader);
  EXPECT_THAT([&] { followers[0].take(0); },
              testing::ThrowsMessage<ops::DeviceLost>(HasSubstr("a step has not ended on rank 2 for 4 s")));
}

TEST(RankMemory, HoldsOnlyItsOwnPartOfEachElement) {
  constexpr ranks::Address kStart = 1 << 20;
  const auto device = ops::open_cpu({.threads = 1});
  // Of a recurrent part that ends at 768, this rank lacks 256 bytes; of a set of pending rows, all.
  const std::vector<Elements> runs{{2, 1024, SharedPart::Recurrent, 768}, {2, 512, SharedPart::Pending}};
  ranks::RankMemory memory;
  memory.add(kStart, std::make_shared<ranks::Allocation>(*device, MemoryKind::Device, kStart, 3072, runs,
                                                         ranks::Gaps{0, 256, 512}));
  const std::byte* const base = memory.find(kStart)->at(kStart).data;
  std::vector<std::array<std::size_t, 3>> parts;
  memory.for_each(kStart + 100, 2972, [&](std::size_t offset, const std::byte* data, std::size_t bytes) {
    parts.push_back({100 + offset, static_cast<std::size_t>(data - base), bytes});
  });
  EXPECT_EQ(parts, (decltype(parts){{100, 100, 412}, {768, 512, 256}, {1024, 768, 512}, {1792, 1280, 256}}));
  EXPECT_THROW(static_cast<void>(memory.copies(kStart, kStart + 3000, 100)), std::logic_error);
}

}  // namespace
}  // namespace outrider::harness
