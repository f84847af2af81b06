#include "model/checkpoint/checkpoint.h"

#include <fmt/core.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <utility>

#include "model/model.h"
#include "model/published_models.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

class CheckpointTest : public testing::Test {
 protected:
  static TestModel hybrid() {
    return {.width = 32, .heads = 1, .kv_heads = 1, .key_heads = 1, .value_heads = 1, .experts = 2, .mtp = true};
  }
  static TestModel llama() { return {.width = 32, .layers = 1, .head_size = 64, .key_heads = 0}; }

  // What opening the files says after `change`.
  template <typename Files, typename Change>
  std::string error_after(Files files, const Change& change) {
    change(files);
    return file_error([&] { const Checkpoint checkpoint(files.write(folder_.path())); });
  }
  std::string with_setting(const TestModel& model, const std::string& key, const std::string& json) {
    return error_after(as_folder(model), [&](FolderModel& files) { files.settings[key] = json; });
  }
  std::string with_key(const TestModel& model, const std::string& key, const GgufValue& value) {
    return error_after(as_gguf(model), [&](GgufModel& files) { files.values[key] = value; });
  }

  TemporaryFolder folder_;
};

TEST_F(CheckpointTest, DescribesThePocketModel) {
  const Checkpoint checkpoint("tests/data/pocket/pocket-Q4_K_M.gguf");
  EXPECT_EQ(checkpoint.config().architecture, "qwen35moe");
  EXPECT_EQ(checkpoint.config().layers.size(), 8);
  EXPECT_TRUE(checkpoint.config().has_mtp);
  EXPECT_THAT(checkpoint.stop_tokens(), ElementsAre(4066, 4064));
}

TEST_F(CheckpointTest, MeasuresThePublishedSizesWithoutLoadingThem) {
  const auto device = ops::open_cpu({.threads = 1});
  for (const PublishedModel& published : published_models()) {
    SCOPED_TRACE(published.model.name);
    const std::size_t file_bytes = write_hollow(published.model, folder_);
    const ModelSizes sizes =
        Model::sizes(Checkpoint(folder_.path()), *device, {.max_tree_rows = 256, .max_draws = 256});
    EXPECT_GT(sizes.loaded, file_bytes);
    EXPECT_LT(sizes.loaded, file_bytes + (1536UL << 20));
    EXPECT_EQ(sizes.page, published.cache_kib_per_token * 1024 * ops::kPageTokens);
    EXPECT_GT(sizes.state, published.state_mib << 20);
    EXPECT_LT(sizes.state, (published.state_mib << 20) * 11 / 10);
  }
}

TEST_F(CheckpointTest, FindsTheEndOfATurnInAnyOfAFoldersFiles) {
  FolderModel files = as_folder(hybrid());
  files.settings["eos_token_id"] = "5";
  const fs::path path = files.write(folder_.path());
  folder_.write("tokenizer_config.json", R"({"eos_token": {"content": "<e>"}})");
  folder_.write("tokenizer.json", R"({"added_tokens": [{"id": 6, "content": "<s>"}, {"id": 7, "content": "<e>"}]})");
  EXPECT_THAT(Checkpoint(path).stop_tokens(), ElementsAre(7, 5));
  folder_.write("tokenizer_config.json", R"({"eos_token": "<e>", "added_tokens_decoder": {"8": {"content": "<e>"}}})");
  folder_.write("generation_config.json", R"({"eos_token_id": [9, 5], "temperature": 1, "top_k": -1})");
  const Checkpoint checkpoint(path / "model.safetensors");
  EXPECT_THAT(checkpoint.stop_tokens(), ElementsAre(9, 5, 8));
}

TEST_F(CheckpointTest, OpensAFineTuneSavedWithoutVisionAndMtp) {
  FolderModel files = as_folder(hybrid());
  files.settings["mtp_num_hidden_layers"] = "1";
  files.outer_settings["model_type"] = R"("qwen3_5_moe_text")";
  for (auto& [name, tensor] : std::exchange(files.tensors, {})) {
    if (name == "lm_head.weight") files.tensors[name] = tensor;
    if (name.starts_with("model.language_model.")) files.tensors["model." + name.substr(21)] = tensor;
  }
  EXPECT_FALSE(Checkpoint(files.write(folder_.path())).config().has_mtp);
}

TEST_F(CheckpointTest, NamesWhatAFolderAsksForInVain) {
  EXPECT_THAT(file_error([&] { const Checkpoint checkpoint(folder_.path()); }), HasSubstr("no config.json"));
  const auto with_outer = [&](const std::string& key, const std::string& json) {
    return error_after(as_folder(llama()), [&](FolderModel& files) { files.outer_settings[key] = json; });
  };
  EXPECT_THAT(with_outer("model_type", R"("gemma3")"), HasSubstr("architecture \"gemma3\" is not supported"));
  EXPECT_THAT(with_outer("quantization_config", R"({"quant_method": "hqq"})"), HasSubstr("hqq"));
  EXPECT_THAT(with_outer("quantization_config", R"({"transform_config": {"config_groups": {}}})"),
              HasSubstr("rotated"));
  EXPECT_THAT(with_setting(llama(), "rope_scaling", R"({"type": "linear"})"),
              HasSubstr("\"linear\": this rope scaling"));
  EXPECT_THAT(with_setting(hybrid(), "rope_parameters", R"({"rope_type": "yarn"})"), HasSubstr("factor is missing"));
  EXPECT_THAT(with_setting(llama(), "attention_bias", "true"), HasSubstr("attention_bias is true"));
  EXPECT_THAT(with_setting(llama(), "hidden_act", R"("gelu")"), HasSubstr("\"gelu\": this activation"));
  EXPECT_THAT(with_setting(llama(), "head_dim", "80"), HasSubstr("heads of size 80"));
  EXPECT_THAT(with_setting(llama(), "num_key_value_heads", "3"), HasSubstr("4 query heads cannot share 3"));
  EXPECT_THAT(with_setting(llama(), "hidden_size", "null"), HasSubstr("hidden_size is missing"));
  EXPECT_THAT(with_setting(llama(), "hidden_size", R"("32")"), HasSubstr("hidden_size is not an integer"));
  EXPECT_THAT(with_setting(hybrid(), "linear_key_head_dim", "64"), HasSubstr("only 128 is supported"));
  EXPECT_THAT(with_setting(hybrid(), "layer_types", R"(["full_attention"])"), HasSubstr("layer_types does not list"));
}

TEST_F(CheckpointTest, NamesWhatAGgufAsksForInVain) {
  EXPECT_THAT(with_key(llama(), "general.architecture", std::string("gemma3")),
              HasSubstr("\"gemma3\" is not supported"));
  EXPECT_THAT(with_key(llama(), "general.architecture", std::string("clip")), HasSubstr("vision part"));
  EXPECT_THAT(with_key(llama(), "llama.rope.scaling.type", std::string("linear")), HasSubstr("rope scaling"));
  EXPECT_THAT(with_key(llama(), "llama.expert_count", 8), HasSubstr("llama.expert_count is 8"));
  EXPECT_THAT(with_key(hybrid(), "qwen35moe.nextn_predict_layers", 5), HasSubstr("supported 1 to 4"));
  EXPECT_THAT(with_key(hybrid(), "qwen35moe.expert_used_count", 3), HasSubstr("3 of 2 experts"));
}

TEST_F(CheckpointTest, NamesTheTensorAtFault) {
  const auto with_tensor = [&](const std::string& name, const FileTensor& tensor) {
    return error_after(as_gguf(llama()), [&](GgufModel& files) { files.tensors[name] = tensor; });
  };
  const FileTensor small = encoded_tensor(WeightType::F32, {2}, std::array{1.0F, 2.0F});
  EXPECT_THAT(with_tensor("blk.0.attn_q.bias", small),
              HasSubstr("biases are not supported (tensor blk.0.attn_q.bias)"));
  EXPECT_THAT(with_tensor("rope_freqs.weight", small), HasSubstr("rope scaling"));
  EXPECT_THAT(with_tensor("blk.1.attn_norm.weight", small), HasSubstr("blk.1.attn_norm.weight has no place"));
  EXPECT_THAT(with_tensor("output.weight", small), HasSubstr("shape [2], but the configuration calls for [200, 32]"));
  EXPECT_THAT(with_tensor("output.weight", {"15", {200, 32}}), HasSubstr("output.weight has type Q8_K, which is not"));
  EXPECT_THAT(with_tensor("output.weight", {"77", {200, 32}}), HasSubstr("has type number 77"));
  EXPECT_THAT(error_after(as_folder(llama()), [](FolderModel& files) { files.tensors.erase("lm_head.weight"); }),
              HasSubstr("tensor lm_head.weight is missing"));

  EXPECT_EQ(with_tensor("output_norm.weight", encoded_tensor(WeightType::F32, {32}, std::vector(32, NAN))), "");
  EXPECT_THAT(
      file_error([&] { Model::sizes(Checkpoint(folder_.path() / "model.gguf"), *ops::open_cpu({.threads = 1})); }),
      HasSubstr("output_norm.weight is not finite"));
}

TEST_F(CheckpointTest, RefusesEveryAbsurdNumberInItsMetadata) {
  for (const TestModel& model : {hybrid(), llama()}) {
    const GgufModel files = as_gguf(model);
    for (const auto& [key, value] : files.values) {
      for (const int absurd : {0, -1, std::numeric_limits<int>::max()}) {
        if (absurd > 0 && std::holds_alternative<float>(value)) continue;
        EXPECT_NE(error_after(files, [&](GgufModel& changed) { changed.values[key] = absurd; }), "") << key << absurd;
      }
    }
  }
}

}  // namespace
}  // namespace outrider
