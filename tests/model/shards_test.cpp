// Ranks that share a model give one device's bits, and hold only their share of it.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "formats/codecs.h"
#include "gpu.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/published_models.h"
#include "model/rank_script.h"
#include "model/shards/cutter.h"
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

// The prompts are longer than the indexer's budget. With five ranks, the n-gram layer is the first of one.
TEST_P(Shards, Qwen4KeepsItsBits) {
  TestModel model = mixture();
  model.layers = 5;
  model.streams = 4;
  model.ngram_layer = 1;
  compare_files(as_gguf(model),
                {{Layers, 2}, {Layers, 4}, {Layers, 5}, {Tensors, 2}, {Tensors, 4}, {Experts, 2}, {Experts, 4}});
  compare_files(as_folder(test_model("qwen4_dense")), {{Tensors, 2}});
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

TEST_F(ShardPlan, ARankOfAPublishedModelHoldsItsShareAndWhatThePlanNames) {
  for (const PublishedModel& published : published_models()) {
    TemporaryFolder folder;
    write_hollow(published.model, folder);
    const Checkpoint checkpoint(folder.path());
    const ModelConfig& config = checkpoint.config();
    ModelOptions options{.max_tree_rows = 256, .max_draws = 256};
    const ModelSizes whole = Model::sizes(checkpoint, *device_, options);
    Splits splits{{Layers, 2}, {Layers, 4}, {Tensors, 2}, {Tensors, 4}};
    if (config.experts > 0) splits.insert(splits.end(), {{Experts, 2}, {Experts, 4}});
    for (const auto& [split, ranks] : splits) {
      std::size_t pages = 0;
      std::size_t states = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        options.shard = plan_shard(checkpoint, *device_, options, split, rank, std::vector<std::size_t>(ranks, 1));
        const ModelSizes own = Model::sizes(checkpoint, *device_, options);
        const std::string line = describe(options.shard, config, own);
        SCOPED_TRACE(published.model.name + ", " + line);
        std::size_t duplicated = 0;
        for (const auto& [what, bytes] : own.duplicated) {
          EXPECT_THAT(line, HasSubstr(std::string(what)));
          duplicated += bytes;
        }
        EXPECT_LE(own.loaded - duplicated, whole.loaded / ranks * 11 / 10);
        EXPECT_LE(duplicated, whole.loaded / 15);
        EXPECT_EQ(own.duplicated.contains("KV heads"), split != Layers && ranks > config.attention.kv_heads);
        pages += own.page;
        states += own.state;
      }
      EXPECT_EQ(pages, whole.page * (split == Layers ? 1 : std::max(1, ranks / config.attention.kv_heads)));
      EXPECT_EQ(states, whole.state);
    }
  }
}

TEST_F(ShardPlan, DealsLayersInProportionToFreeMemory) {
  TemporaryFolder folder;
  write_hollow(published_models().front().model, folder);
  const Checkpoint checkpoint(folder.path());
  const std::vector<std::size_t> free{48UL << 30, 8UL << 30, 24UL << 30};
  std::vector<double> fills;
  int next_layer = 0;
  for (const int rank : {1, 2, 0}) {
    ModelOptions options = kScriptOptions;
    options.shard = plan(checkpoint, Layers, rank, free);
    EXPECT_EQ(std::exchange(next_layer, options.shard.end_layer), options.shard.first_layer);
    fills.push_back(static_cast<double>(Model::sizes(checkpoint, *device_, options).loaded) / free[rank]);
  }
  EXPECT_EQ(next_layer, 64);
  EXPECT_LT(std::ranges::max(fills), 1.15 * std::ranges::min(fills));
}

TEST_F(ShardPlan, RanksReadEachWeightOfTheFileOnce) {
  const TemporaryFolder folder;
  const Checkpoint checkpoint(as_gguf(mixture()).write(folder.path()));
  TensorTable table(checkpoint);
  for (const Split split : {Tensors, Experts}) {
    for (const Tensor tensor : {Tensor::Embedding, Tensor::DeltaQkv, Tensor::ExpertUp, Tensor::ExpertDown}) {
      std::size_t bytes = 0;
      for (const auto mapped : table.matrices(tensor).mapped) bytes += mapped.size();
      std::vector<std::span<const std::byte>> read;
      for (int rank = 0; rank < 4; ++rank) {
        const Cutter cutter(checkpoint.config(), checkpoint.layout(), {.split = split, .rank = rank, .ranks = 4});
        std::ranges::copy(table.matrices(tensor, 0, cutter.part(tensor)).mapped, std::back_inserter(read));
      }
      std::ranges::sort(read, {}, [](const auto& span) { return span.data(); });
      for (std::size_t i = 0; i < read.size(); ++i) {
        EXPECT_TRUE(i == 0 || read[i - 1].data() + read[i - 1].size() <= read[i].data());
        bytes -= read[i].size();
      }
      EXPECT_EQ(bytes, 0);
    }
  }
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
