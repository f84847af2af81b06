// Random drafts against the blocks that their authors' code gives; tests/data/drafts/make_fixtures.py makes both.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <tuple>

#include "formats/safetensors.h"
#include "formats/test_files.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/sequence.h"
#include "ops/faulty_device.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

fs::path fixture(const std::string& name) { return fs::path("tests/data/drafts/random") / name; }

std::vector<float> expected(const std::string& name) {
  static const Safetensors kFile(fixture(""));
  return decoded(kFile.tensors().at(name));
}

class BlockDraft : public DeviceTest, public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override { open_device(std::get<0>(GetParam())); }

  // The draft's cache is filled by a prompt, a plain step, and a tree of which a side branch is kept.
  void compare(ModelOptions options, double tolerance, const std::string& file = std::get<1>(GetParam())) {
    const Checkpoint target(fixture("target"));
    const DraftCheckpoint draft(fixture(file), target.config());
    options.draft = &draft;
    Model model(target, *device_, options);
    const std::vector<float> numbers = expected("text");
    const Tokens text(numbers.begin(), numbers.end());
    for (const int anchor : {5, 60, 150}) {
      // GGUF cannot say that a window is measured from the block's start.
      if (anchor > 5 && file == "speculators-dspark.gguf") break;
      SCOPED_TRACE(fmt::format("anchor at {}", anchor));
      Sequence sequence(model, *device_);
      sequence.prompt(std::span(text).first(anchor - 4));
      sequence.decode(std::span(text).subspan(anchor - 4, 1));
      const Tokens tree{text[anchor - 3], 7, 8, text[anchor - 2], text[anchor - 1], 9};
      sequence.tree(tree, std::vector{-1, 0, 1, 0, 3, 4});
      sequence.keep(tree, std::vector{0, 3, 4});
      const std::vector<ops::Drawn> drawn = sequence.block(text[anchor]);
      const std::string prefix = fmt::format("{}.{}.", fs::path(file).stem().string(), anchor);
      EXPECT_LT(relative_error(all_logits(model, draft, drawn.size()), expected(prefix + "logits")), tolerance);
      if (tolerance < 0.01) compare_draws(drawn, expected(prefix + "tokens"), expected(prefix + "confidences"));
    }
  }

  static std::vector<float> all_logits(Model& model, const DraftCheckpoint& draft, std::size_t draws) {
    std::vector<float> all;
    for (std::size_t i = 0; i < draws; ++i) {
      const std::vector<float> by_token = model.logits(static_cast<int>(i));
      if (draft.head_tokens().empty()) all.insert(all.end(), by_token.begin(), by_token.end());
      for (const TokenId token : draft.head_tokens()) all.push_back(by_token[token]);
    }
    return all;
  }

  static void compare_draws(std::span<const ops::Drawn> drawn, std::span<const float> tokens,
                            std::span<const float> confidences) {
    ASSERT_EQ(drawn.size(), tokens.size());
    double error = 0;
    for (std::size_t i = 0; i < drawn.size(); ++i) {
      EXPECT_EQ(drawn[i].token, tokens[i]) << "draft " << i;
      error += std::abs(drawn[i].confidence - confidences[i]);
    }
    // On average, since a near tie for a selector's last candidate moves one share.
    EXPECT_LT(error / static_cast<double>(drawn.size()), 0.005);
  }
};

TEST_P(BlockDraft, GivesTheBlocksOfItsReference) {
  ModelOptions options = kTestOptions;
  options.quantise_draft = false;
  compare(options, std::get<1>(GetParam()) == "dflash.gguf" ? 0.03 : 0.003);
}

TEST_P(BlockDraft, StaysCloseWithEightBitWeightsAndCache) {
  ModelOptions options = kTestOptions;
  options.cache_type = ops::CacheType::Q8;
  compare(options, 0.05);
}

TEST_P(BlockDraft, StaysCloseWithAFourBitCache) {
  ModelOptions options = kTestOptions;
  options.quantise_draft = false;
  options.cache_type = ops::CacheType::Q4;
  compare(options, 0.3);
}

INSTANTIATE_TEST_SUITE_P(, BlockDraft,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("dflash", "dflash2", "dspark", "speculators-dspark",
                                                          "speculators-dflash2", "deepspec-dflash", "deepspec-dspark",
                                                          "dflash.gguf", "dflash2.gguf", "dspark.gguf",
                                                          "speculators-dspark.gguf")),
                         [](const auto& test) {
                           std::string name = std::get<1>(test.param) + "_" + std::get<0>(test.param);
                           std::ranges::replace_if(name, [](char c) { return c == '-' || c == '.'; }, '_');
                           return name;
                         });

using PlantedDraftError = BlockDraft;

// The error is 1%, which is about three times the tolerance. ops_tests plants one in Select.
TEST_P(PlantedDraftError, FailsTheComparisonWithTheReference) {
  const std::string& fault = std::get<1>(GetParam());
  ModelOptions options = kTestOptions;
  options.quantise_draft = false;
  device_ = std::make_unique<FaultyDevice>(std::move(device_), fault, 0.01F);
  EXPECT_EQ(finds_a_difference([&] { compare(options, 0.003, "dflash2"); }), fault != "None");
}

INSTANTIATE_TEST_SUITE_P(, PlantedDraftError,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("None", "Tap", "CacheLayers", "BlockAttention", "MixInput",
                                                          "MixResidual")),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

std::string refusal(const fs::path& path, const std::function<void(ModelConfig&)>& change = {}) {
  ModelConfig target = Checkpoint(fixture("target")).config();
  if (change) change(target);
  return file_error([&] { DraftCheckpoint(path, target); });
}

// Of a draft with `from` replaced in its config.json.
std::string refusal_of_edited(const std::string& name, const std::string& from, const std::string& to) {
  std::stringstream config;
  config << std::ifstream(fixture(name) / "config.json").rdbuf();
  TemporaryFolder folder;
  folder.write("config.json", config.str().replace(config.str().find(from), from.size(), to));
  fs::copy(fixture(name) / "model.safetensors", folder.path());
  return refusal(folder.path());
}

TEST(DraftFiles, NameWhatDoesNotFitTheTarget) {
  EXPECT_EQ(refusal(fixture("dflash/model.safetensors")), "");
  EXPECT_THAT(refusal(fixture("dflash"), [](ModelConfig& target) { target.width = 128; }),
              HasSubstr("for another model: it needs a hidden size of 64, and the model has 128"));
  EXPECT_THAT(refusal(fixture("dspark"), [](ModelConfig& target) { target.layers.resize(8); }),
              HasSubstr("a layer count of 4, and the model has 8"));
  EXPECT_THAT(refusal(fixture("speculators-dspark"), [](ModelConfig& target) { target.vocabulary = 300; }),
              HasSubstr("a vocabulary of 200, and the model has 300"));
  EXPECT_THAT(refusal(fixture("dflash2.gguf"), [](ModelConfig& target) { target.vocabulary = 300; }),
              HasSubstr("selector_predecessor.weight has the shape [200, 16]"));
  EXPECT_THAT(refusal(fixture("dflash.gguf"), [](ModelConfig& target) { target.vocabulary = 100; }),
              HasSubstr("its mask token is 199"));
  EXPECT_THAT(refusal(fixture("dflash.gguf"), [](ModelConfig& target) { target.layers.resize(2); }),
              HasSubstr("it reads layer 2, and the model's last is 1"));
  EXPECT_THAT(refusal(fixture("dflash"), [](ModelConfig& target) { target.streams.count = 4; }),
              HasSubstr("a block draft reads one residual stream, and llama has 4"));
}

TEST(DraftFiles, RefuseWhatIsNoKnownDraft) {
  EXPECT_THAT(refusal(fixture("target")), HasSubstr("not a DFlash, DFlash2 or DSpark draft"));
  EXPECT_THAT(refusal("tests/data/pocket/pocket-Q4_K_M.gguf"), HasSubstr("its architecture is \"qwen35moe\""));
  EXPECT_THAT(file_error([] { Checkpoint(fixture("dflash")); }), HasSubstr("--draft"));
  EXPECT_THAT(file_error([] { Checkpoint(fixture("dflash.gguf")); }), HasSubstr("--draft"));
  EXPECT_THAT(refusal_of_edited("dflash", "\"block_size\"", "\"selected_prefix_rank\": 4, \"block_size\""),
              HasSubstr("dflash_config.selected_prefix_rank"));
  EXPECT_THAT(refusal_of_edited("dflash", "\"block_size\"", "\"output_multiplier\": 2, \"block_size\""),
              HasSubstr("output_multiplier is 2"));
  EXPECT_THAT(refusal_of_edited("dflash", "\"intermediate_size\": 32", "\"intermediate_size\": 64"),
              HasSubstr("layers.0.mlp.gate_proj.weight has the shape [32, 64]"));
  EXPECT_THAT(refusal_of_edited("speculators-dspark", "vanilla", "rnn"), HasSubstr("markov_head_type is \"rnn\""));
  EXPECT_THAT(refusal_of_edited("speculators-dspark", "type\": \"dspark", "type\": \"eagle3"), HasSubstr("eagle3"));
  EXPECT_THAT(refusal_of_edited("speculators-dspark", "type\": \"dspark", "type\": \"dflash"),
              HasSubstr("tensor confidence_head.proj.bias belongs to a kind of draft that is not supported"));
}

}  // namespace
}  // namespace outrider
