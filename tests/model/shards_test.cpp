// Ranks that share a model give one device's bits, and hold only their share of it.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "formats/codecs.h"
#include "gpu.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/rank_script.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"
#include "ops/ranks/open.h"
#include "ops/weights.h"

namespace outrider {
namespace {

using enum Split;
using testing::HasSubstr;
using Splits = std::vector<std::pair<Split, int>>;

const char* const kPocket = "tests/data/pocket/pocket-Q4_K_M.gguf";

// Four ranks have one key head each, and two of them each KV head. The feed-forward width and the vocabulary leave the
// last rank less than the others.
TestModel hybrid() {
  return {.width = 128, .key_heads = 4, .value_heads = 12, .feed_forward = 224, .tied_head = true, .mtp = true};
}

// A rank's part of the experts' hidden values is an odd number of blocks.
TestModel mixture() {
  return {.width = 128, .key_heads = 4, .value_heads = 4, .experts = 8, .expert_width = 128, .mtp = true};
}

// Gives the matrices these types in turn, and random weights.
void retype(GgufModel& files, std::span<const WeightType> types) {
  ops::Random random;
  std::size_t next = 0;
  for (auto& [name, tensor] : files.tensors) {
    if (tensor.type != "F16" || name.find("conv") != std::string::npos) continue;
    const int columns = static_cast<int>(tensor.shape.back());
    const WeightType type =
        columns % column_unit(types[next % types.size()]) == 0 ? types[next++ % types.size()] : WeightType::Q8_0;
    const int rows = static_cast<int>(tensor.bytes.size() / 2 / columns);
    const std::vector<std::byte> bytes = ops::random_weights(random, type, rows, columns).bytes;
    tensor.type = type_name(type);
    tensor.bytes.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  EXPECT_GE(next, types.size());
}

class Shards : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() != "cpu") open_gpu_or_skip();
  }

  static std::unique_ptr<ops::Device> open() {
    return GetParam() == "cpu" ? ops::open_cpu({.threads = 1}) : ops::open_cuda();
  }

  static void compare(const Checkpoint& checkpoint, const Splits& splits,
                      const ModelOptions& options = kScriptOptions) {
    const Transcript expected = run_script(checkpoint, options, open);
    ASSERT_FALSE(expected.back().words.empty());
    for (const auto& [split, ranks] : splits) {
      EXPECT_EQ(differences(run_script(checkpoint, options, open, split, ranks), expected), "")
          << "split " << static_cast<int>(split) << " over " << ranks << " ranks";
    }
  }

  void compare_files(const auto& files, const Splits& splits, const ModelOptions& options = kScriptOptions) {
    compare(Checkpoint(files.write(folder_.path())), splits, options);
  }

  TemporaryFolder folder_;
};

TEST_P(Shards, AHybridWithTiledHeadsKeepsItsBits) {
  ModelOptions options = kScriptOptions;
  options.min_shortlist = 64;
  compare_files(as_gguf(hybrid()), {{Layers, 2}, {Layers, 4}, {Tensors, 2}, {Tensors, 4}}, options);
}

TEST_P(Shards, AHybridFromAFolderKeepsItsBitsWithAnEightBitCache) {
  ModelOptions options = kScriptOptions;
  options.cache_type = ops::CacheType::Q8;
  compare_files(as_folder(hybrid()), {{Tensors, 2}}, options);
}

// The whole model's 12 query heads for a KV head take other kernels on Hopper than a rank's 6 or 3 would.
TEST_P(Shards, ALlamaKeepsItsBits) {
  compare_files(as_gguf({.width = 128, .heads = 12, .kv_heads = 1, .key_heads = 0, .feed_forward = 128}),
                {{Layers, 3}, {Tensors, 2}, {Tensors, 4}});
}

TEST_P(Shards, FloatExpertsKeepTheirBits) {
  compare_files(as_folder(mixture()), {{Layers, 4}, {Tensors, 2}, {Tensors, 4}, {Experts, 2}, {Experts, 4}});
}

TEST_P(Shards, Qwen3NextsInterleavedProjectionsKeepTheirBits) {
  compare_files(as_folder(test_model("next")), {{Tensors, 2}, {Experts, 2}});
}

TEST_P(Shards, EveryTypeOfAGgufKeepsItsBits) {
  TestModel model = mixture();
  model.width = model.expert_width = 256;
  GgufModel files = as_gguf(model);
  retype(files, std::span(kWeightTypes).first(static_cast<std::size_t>(WeightType::NVFP4)));
  compare_files(files, {{Tensors, 4}, {Experts, 4}});
}

TEST_P(Shards, QuantisedExpertsMayBeCutWithinASlab) {
  GgufModel files = as_gguf(mixture());
  retype(files, std::array{WeightType::Q8_0});
  compare_files(files, {{Tensors, 4}});
}

TEST_P(Shards, ThePocketModelKeepsItsBitsWithEachBlockDraft) {
  const Checkpoint target(kPocket);
  const std::vector<std::pair<std::string, Splits>> drafts{
      {"dflash", {{Layers, 2}, {Tensors, 2}}}, {"dflash2", {{Layers, 4}, {Experts, 2}}}, {"dspark", {{Tensors, 2}}}};
  for (const auto& [name, splits] : drafts) {
    SCOPED_TRACE(name);
    const DraftCheckpoint draft("tests/data/drafts/pocket-" + name, target.config());
    ModelOptions options = kScriptOptions;
    options.draft = &draft;
    options.min_shortlist = 1024;
    compare(target, splits, options);
  }
}

INSTANTIATE_TEST_SUITE_P(, Shards, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

class ShardPlan : public testing::Test {
 protected:
  Shard plan(const Checkpoint& checkpoint, Split split, int rank, const std::vector<std::size_t>& free) {
    return plan_shard(checkpoint, *device_, kScriptOptions, split, rank, free);
  }

  std::string refusal(const TestModel& model, Split split, int ranks) {
    const TemporaryFolder folder;
    try {
      plan(Checkpoint(as_gguf(model).write(folder.path())), split, 0, std::vector<std::size_t>(ranks, 1));
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return {};
  }

  std::unique_ptr<ops::Device> device_ = ops::open_cpu({.threads = 1});
};

TEST_F(ShardPlan, NamesWhatForbidsASplitAndTheCountsThatWouldWork) {
  TestModel model{
      .width = 128, .layers = 1, .heads = 12, .kv_heads = 4, .head_size = 64, .key_heads = 0, .feed_forward = 128};
  EXPECT_EQ(
      refusal(model, Tensors, 3),
      "--tensor-parallel cannot split this model over 3 ranks: it has 4 KV heads; 2, 4 ranks or a split by layers "
      "would work");
  EXPECT_THAT(refusal(model, Tensors, 8), HasSubstr("it has 12 attention heads"));
  EXPECT_THAT(refusal(model, Experts, 2), HasSubstr("this model is dense"));
  EXPECT_THAT(refusal(model, Layers, 2), HasSubstr("at most one rank for each of the model's 1, not 2"));
  model.width = 32;
  EXPECT_THAT(refusal(model, Tensors, 2), HasSubstr("width of 32 does not divide into equal multiples of 32; only a"));
  EXPECT_THAT(refusal({.width = 128, .value_heads = 2}, Tensors, 4), HasSubstr("it has 2 DeltaNet key heads"));
  model = {.width = 64, .value_heads = 2, .experts = 3, .expert_width = 32};
  EXPECT_THAT(refusal(model, Tensors, 2), HasSubstr("its experts' width of 32"));
  EXPECT_THAT(refusal(model, Experts, 2), HasSubstr("it has 3 experts"));
}

// The comparisons could not fail if a rank's results were all its own.
TEST_F(ShardPlan, ARankThatExchangesNothingGivesOtherLogits) {
  const Checkpoint checkpoint(kPocket);
  const auto logits = [&](ops::Collectives* ranks) {
    ModelOptions options = kScriptOptions;
    if (ranks != nullptr) options.shard = {.split = Tensors, .ranks = 2, .collectives = ranks};
    Model model(checkpoint, *device_, options);
    const Sequences memory(model, *device_, 1, 1);
    StepBuilder builder;
    builder.start(ops::StepKind::Tree);
    builder.add_sequence(memory[0], 0);
    builder.add_row(5);
    builder.add_draw();
    model.run(builder.step());
    return model.logits(0).front();
  };
  EXPECT_NE(logits(ops::open_silent(0, 2).get()), logits(nullptr));
}

}  // namespace
}  // namespace outrider
