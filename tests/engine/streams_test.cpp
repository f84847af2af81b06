// What a model with residual streams and an n-gram layer keeps of a request, through every place that it may go to.
#include <gmock/gmock.h>

#include <filesystem>

#include "engine/harness.h"
#include "formats/mapped_file.h"
#include "model/test_towers.h"
#include "vision/image.h"

namespace outrider::harness {
namespace {

class StreamModel : public OnDevice {
 protected:
  static EngineOptions drafting() {
    return {.device = GetParam(), .threads = 1, .context_tokens = 1024, .speculation = {DrafterChoice::Mtp, 3}};
  }
  static EngineOptions uncached() {
    EngineOptions all = drafting();
    all.prefix_device_bytes = all.prefix_host_bytes = 0;
    return all;
  }

  static std::vector<TokenId> tokens(int count, int seed) {
    std::vector<TokenId> all = random_tokens(count, seed);
    for (TokenId& token : all) token %= kPlaceholder;
    return all;
  }
  // The weights are random, so only the noise that drafts share with the model gets some of them accepted.
  static Request request(std::vector<TokenId> prompt) {
    Request made = sampled(std::move(prompt), 24, 1);
    made.sampling = {.temperature = 2, .seed = 1};
    return made;
  }

  // Equal counts of drafts show that MTP's state came through too.
  static void expect_same(const Reply& reply, const Reply& expected) {
    EXPECT_EQ(reply.tokens.size(), 24) << reply.summary.error;
    EXPECT_EQ(reply.bits(), expected.bits());
    const DraftCounts& drafts = reply.summary.speculation.total;
    EXPECT_EQ(drafts.drafted, expected.summary.speculation.total.drafted);
    EXPECT_EQ(drafts.accepted, expected.summary.speculation.total.accepted);
    EXPECT_GT(drafts.accepted, 0);
    EXPECT_LT(drafts.accepted, drafts.drafted);
  }

  static constexpr TokenId kPlaceholder = 199;
  TemporaryFolder folder_;
  std::filesystem::path model_ = as_gguf(test_model("qwen4")).write(folder_.path());
};
OUTRIDER_ON_EACH_DEVICE(StreamModel);

// Each prompt parts from the last just after a cut, where its n-grams and its convolution reach back into the hit.
TEST_P(StreamModel, HitsFromEveryTierGiveTheBitsAndDraftsOfAColdRun) {
  Engine cold(model_, uncached());
  const auto expect_hit = [&](Engine& engine, int conversation, int ending, int length) {
    const Request asked = request(tokens(256, conversation) + tokens(2, ending));
    const Reply reply = generate(engine, asked);
    EXPECT_EQ(reply.summary.cached_tokens, length);
    expect_same(reply, generate(cold, asked));
  };
  const TemporaryFolder cache;
  EngineOptions small = drafting();
  small.context_tokens = small.cache_tokens = 384;
  small.cache_dir = cache.path();
  {
    Engine engine(model_, small);
    expect_hit(engine, 1, 10, 0);
    expect_hit(engine, 1, 11, 256);
    // The KV cache has no room for both, so a GPU's first conversation comes back from host memory.
    expect_hit(engine, 2, 12, 0);
    expect_hit(engine, 1, 13, 256);
  }
  Engine restarted(model_, small);
  expect_hit(restarted, 2, 14, 256);
}

TEST_P(StreamModel, ExpertsInHostMemoryChangeNoBit) {
  if (GetParam() == DeviceChoice::Cpu) GTEST_SKIP() << "the CPU's memory is the host's";
  const std::vector requests{request(tokens(5, 1)), request(tokens(300, 2))};
  Engine whole(model_, drafting());
  const std::vector<Reply> expected = generate_together(whole, requests);
  for (const std::size_t mebibytes : {0, 2}) {
    EngineOptions limited = drafting();
    limited.expert_cache_bytes = mebibytes << 20;
    Engine engine(model_, limited);
    for (std::size_t i = 0; i < requests.size(); ++i) expect_same(generate(engine, requests[i]), expected[i]);
    EXPECT_GT(engine.stats().expert_misses, 0);
  }
}

TEST_P(StreamModel, ImagesGiveTheSameTextWhateverTheDraftsAndTheCache) {
  const TemporaryFolder tower;
  const auto seeing = [&, mmproj = as_mmproj(test_tower("tiny")).write(tower.path())](EngineOptions all) {
    all.mmproj = mmproj;
    all.image_max_tokens = 256;
    return all;
  };
  const auto showing = [](const Engine& engine, const std::string& name) {
    Request asked = request(tokens(250, 1));
    const std::string file(MappedFile("tests/data/images/" + name + ".png").text());
    asked.images.push_back({250, engine.image_reader()->read(file, name)});
    asked.prompt.insert(asked.prompt.end(), asked.images[0].image->tokens(), kPlaceholder);
    asked.prompt.push_back(1);
    return asked;
  };
  Engine cold(model_, seeing(uncached()));
  const Reply expected = generate(cold, showing(cold, "wide"));
  Request blind = showing(cold, "wide");
  blind.images.clear();
  EXPECT_NE(generate(cold, blind).bits(), expected.bits());
  cold.set_speculation({DrafterChoice::Off});
  EXPECT_EQ(generate(cold, showing(cold, "wide")).bits(), expected.bits());

  Engine engine(model_, seeing(drafting()));
  expect_same(generate_together(engine, {showing(engine, "tall"), showing(engine, "wide")})[1], expected);
  const Reply hit = generate(engine, showing(engine, "wide"));
  EXPECT_GT(hit.summary.cached_tokens, 250);
  expect_same(hit, expected);
}

}  // namespace
}  // namespace outrider::harness
