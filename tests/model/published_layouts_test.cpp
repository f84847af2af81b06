// The same weights in each layout that converters and trainers write, and what is refused.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <utility>

#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/draft_checkpoint.h"
#include "model/checkpoint/tensor_table.h"
#include "model/model.h"
#include "model/test_models.h"
#include "ops/cpu/open.h"
#include "ops/faulty_device.h"
#include "text/tokenizer.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using testing::Contains;
using testing::HasSubstr;

TestModel small(int experts) {
  return {.width = 32, .heads = 2, .kv_heads = 1, .key_heads = 1, .value_heads = 2, .experts = experts, .mtp = true};
}

// Every tensor of every layer, as the operators get it.
std::vector<std::vector<float>> weights_of(const ModelFiles& files) {
  TensorTable table(files);
  std::vector<std::vector<float>> all;
  for (int layer = 0; layer < std::ssize(files.layout().layers); ++layer) {
    for (int index = 0; index <= static_cast<int>(Tensor::FeedForwardConvDeltas); ++index) {
      const auto tensor = static_cast<Tensor>(index);
      if (table.has(tensor, layer)) all.push_back(table.values(tensor, layer));
    }
  }
  return all;
}

void merge(FileTensors& tensors, int layer, const std::string& name, const std::vector<std::string>& parts) {
  std::vector<float> values;
  for (const std::string& part : parts) {
    const FileTensor tensor = tensors.extract(fmt::format("blk.{}.{}.weight", layer, part)).mapped();
    const WeightType type = tensor.type == "F32" ? WeightType::F32 : WeightType::F16;
    std::ranges::copy(decoded({type, "", tensor.shape, std::as_bytes(std::span(tensor.bytes))}),
                      std::back_inserter(values));
  }
  tensors[fmt::format("blk.{}.{}.weight", layer, name)] =
      encoded_tensor(WeightType::F32, {std::ssize(values) / 32, 32}, values);
}

FileTensors take(FileTensors& tensors, std::string_view prefix) {
  FileTensors taken = tensors;
  std::erase_if(taken, [&](const auto& entry) { return !entry.first.starts_with(prefix); });
  std::erase_if(tensors, [&](const auto& entry) { return entry.first.starts_with(prefix); });
  return taken;
}

void replace_in_names(FileTensors& tensors, const std::string& from, const std::string& to) {
  for (auto& [name, tensor] : std::exchange(tensors, {})) {
    std::string changed = name;
    if (const std::size_t at = name.find(from); at != std::string::npos) changed.replace(at, from.size(), to);
    tensors[changed] = std::move(tensor);
  }
}

class PublishedLayout : public testing::Test {
 protected:
  template <typename Files>
  void expect_weights(const fs::path& path, const Files& original) {
    const TemporaryFolder other;
    EXPECT_TRUE(weights_of(Checkpoint(path)) == weights_of(Checkpoint(original.write(other.path()))));
  }
  template <typename Files>
  Checkpoint open(const Files& files, std::optional<double> rope_scale = {}) {
    return Checkpoint(files.write(folder_.path()), rope_scale);
  }
  std::string with_key(const std::string& key, const GgufValue& value) {
    GgufModel files = as_gguf(small(2));
    files.values[key] = value;
    return file_error([&] { open(files); });
  }
  std::string with_setting(const std::string& key, const std::string& json) {
    FolderModel files = as_folder(small(2));
    files.settings[key] = json;
    return file_error([&] { open(files); });
  }
  // Writes the model as --no-mtp does, and gives the bytes of what --mtp writes.
  std::string write_trunk(const std::string& name, const TestModel& model) {
    GgufModel files = as_gguf(model);
    GgufModel companion = files;
    companion.tensors = take(files.tensors, fmt::format("blk.{}.", model.layers));
    for (const char* copy : {"token_embd.weight", "output.weight", "output_norm.weight"}) {
      companion.tensors[copy] = files.tensors[copy];
      std::ranges::fill(companion.tensors[copy].bytes, 0);
    }
    files.values.erase("qwen35moe.nextn_predict_layers");
    files.values["qwen35moe.block_count"] = model.layers;
    folder_.write(name, gguf_bytes(files.values, files.tensors));
    return gguf_bytes(companion.values, companion.tensors);
  }

  TemporaryFolder folder_;
};

TEST_F(PublishedLayout, MergedProjections) {
  GgufModel files = as_gguf(small(0));
  for (const int layer : {0, 1, 2}) {
    merge(files.tensors, layer, "attn_qkv_gate", {"attn_qkv", "attn_gate"});
    merge(files.tensors, layer, "ssm_beta_alpha", {"ssm_beta", "ssm_alpha"});
  }
  for (const int layer : {3, 4}) merge(files.tensors, layer, "attn_qkv", {"attn_q", "attn_k", "attn_v"});
  expect_weights(files.write(folder_.path()), as_gguf(small(0)));
  files.tensors["blk.0.ssm_alpha.weight"] = as_gguf(small(0)).tensors["blk.0.ssm_alpha.weight"];
  EXPECT_THAT(file_error([&] { open(files); }), HasSubstr("blk.0.ssm_alpha.weight has no place"));
}

TEST_F(PublishedLayout, ScalesBesideOrdinaryTypes) {
  GgufModel files = as_gguf(small(2));
  const Checkpoint plain(files.write(folder_.path() / "plain"));
  const std::array factors = {0.5F, 3.0F};
  files.tensors["blk.0.ffn_gate_up_exps.scale"] = encoded_tensor(WeightType::F32, {2}, factors);
  files.tensors["blk.1.ffn_up_exps.scale"] = encoded_tensor(WeightType::F32, {2}, factors);
  files.tensors["blk.1.ssm_out.scale"] = encoded_tensor(WeightType::F32, {1}, std::span(factors).first(1));
  files.tensors["blk.1.ssm_out.input_scale"] = files.tensors["blk.1.ssm_out.scale"];
  const Checkpoint scaled = open(files);
  for (const auto& [tensor, layer] : {std::pair{Tensor::ExpertUp, 0}, {Tensor::ExpertUp, 1}, {Tensor::DeltaOut, 1}}) {
    std::vector<float> expected = TensorTable(plain).values(tensor, layer);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] *= factors[tensor == Tensor::ExpertUp ? 2 * i / expected.size() : 0];
    }
    EXPECT_TRUE(TensorTable(scaled).values(tensor, layer) == expected);
  }
  files.tensors["blk.1.ssm_out.scale"] = files.tensors["blk.1.ffn_up_exps.scale"];
  EXPECT_THAT(file_error([&] { open(files); }), HasSubstr("ssm_out.scale is not one F32 number"));
}

TEST_F(PublishedLayout, MtpInAGgufBesideTheModel) {
  for (const char* place : {"mtp-m-Q8_0.gguf", "MTP/mtp-m-Q4_0.gguf"}) {
    const std::string companion = write_trunk("m-Q4_K_M.gguf", small(2));
    const fs::path model = folder_.path() / "m-Q4_K_M.gguf";
    EXPECT_EQ(Checkpoint(model).why_no_mtp(), "the model has no MTP weights");
    const fs::path file = folder_.write(place, companion);
    EXPECT_EQ(Checkpoint(model).mtp_path(), file);
    expect_weights(model, as_gguf(small(2)));
    EXPECT_THAT(file_error([&] { Checkpoint{file}; }), HasSubstr("MTP block; name the model"));
    fs::remove(file);
  }
}

TEST_F(PublishedLayout, ACompanionThatDoesNotFitIsReportedAndPassedOver) {
  const std::string wider = write_trunk("m-Q4_K_M.gguf", small(4));
  const std::string right = write_trunk("m-Q4_K_M.gguf", small(2));
  const fs::path model = folder_.path() / "m-Q4_K_M.gguf";
  for (const auto& [bytes, reason] : {std::pair{wider, "has the shape"}, {right.substr(0, 9999), "truncated"}}) {
    folder_.write("mtp-m-Q4_K_M.gguf", bytes);
    const Checkpoint checkpoint(model);
    EXPECT_FALSE(checkpoint.config().has_mtp);
    EXPECT_THAT(checkpoint.why_no_mtp(), testing::AllOf(HasSubstr("mtp-m-Q4_K_M.gguf cannot be"), HasSubstr(reason)));
  }
  folder_.write("mtp-m-Q8_0.gguf", right);
  expect_weights(model, as_gguf(small(2)));
}

TEST_F(PublishedLayout, MtpInAShardBesideTheSingleFile) {
  FolderModel files = as_folder(small(2));
  const std::string shard = safetensors_bytes(take(files.tensors, "mtp."));
  EXPECT_FALSE(open(files).config().has_mtp);
  for (const std::string index : {R"({"a": "model.safetensors", "b": "model_mtp.safetensors"})",
                                  R"({"a": "model.safetensors"})", R"({"a": "left-over.safetensors"})", "["}) {
    folder_.write("model.safetensors.index.json", "{\"weight_map\": " + index + "}");
    const fs::path file = folder_.write("model_mtp.safetensors", shard);
    expect_weights(folder_.path(), as_folder(small(2)));
    fs::remove(file);
    EXPECT_THAT(Checkpoint(folder_.path()).why_no_mtp(),
                HasSubstr(index.find("mtp") != std::string::npos ? "model_mtp.safetensors" : "has no MTP weights"));
  }
}

TEST_F(PublishedLayout, OllamasBlob) {
  GgufModel files = as_gguf(small(2));
  take(files.tensors, "blk.4.");
  FileTensors mtp = as_folder(small(2)).tensors;
  mtp = take(mtp, "mtp.");
  // Its converter renames what the trunk has too, and leaves the rest and all values as safetensors have them.
  for (const auto& [from, to] : {std::pair{"input_layernorm", "attn_norm"},
                                 {"post_attention_layernorm", "post_attention_norm"},
                                 {"self_attn.o_proj", "attn_output"},
                                 {"self_attn.", "attn_"},
                                 {"attn_q_proj", "attn_q"},
                                 {"attn_k_proj", "attn_k"},
                                 {"attn_v_proj", "attn_v"},
                                 {"mlp.gate.", "ffn_gate_inp."},
                                 {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
                                 {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                                 {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                                 {"mlp.shared_expert.down_proj", "ffn_down_shexp"}}) {
    replace_in_names(mtp, from, to);
  }
  files.tensors.merge(mtp);
  replace_in_names(files.tensors, "ssm_dt.bias", "ssm_dt");
  files.tensors["v.blk.0.attn_q.bias"] = files.tensors["output_norm.weight"];
  files.values.erase("qwen35moe.nextn_predict_layers");
  for (const auto& [key, value] : GgufValues{{"block_count", 4},
                                             {"attention.head_count_kv", std::vector{0, 0, 0, 1}},
                                             {"feed_forward_length", 0},
                                             {"mrope_sections", std::vector{11, 11, 10}},
                                             {"rope.mrope_interleaved", true},
                                             {"ssm.v_head_reordered", true},
                                             {"vision.block_count", 27},
                                             {"image_token_id", 9}}) {
    files.values["qwen35moe." + key] = value;
  }
  files.values["tokenizer.ggml.eos_token_ids"] = std::vector{7, 8};
  const fs::path blob = folder_.write("sha256-0123", gguf_bytes(files.values, files.tensors));
  expect_weights(blob, as_gguf(small(2)));
  const Checkpoint checkpoint(blob);
  EXPECT_THAT(checkpoint.stop_tokens(), testing::ElementsAre(7, 8));
  EXPECT_THAT(checkpoint.notes(), Contains(HasSubstr("no chat template")));
  EXPECT_EQ(checkpoint.config().traits.chat_template,
            MappedFile("tests/data/templates/chat_template.qwen3.6.jinja").text());
  EXPECT_THAT(with_key("qwen35moe.attention.head_count_kv", std::vector{0, 2, 0, 1}), HasSubstr("differs between"));
}

TEST_F(PublishedLayout, OptionalAndSpareMtpTensors) {
  GgufModel files = as_gguf(small(0));
  files.values["qwen35.block_count"] = 6;
  files.values["qwen35.nextn_predict_layers"] = 2;
  files.tensors["blk.5.nextn.enorm.weight"] = files.tensors.extract("blk.4.nextn.shared_head_norm.weight").mapped();
  files.tensors["blk.4.nextn.shared_head_head.weight"] = files.tensors["output.weight"];
  const Checkpoint checkpoint = open(files);
  TensorTable table(checkpoint);
  EXPECT_EQ(table.values(Tensor::MtpFinalNorm, 4), table.values(Tensor::FinalNorm));
}

TEST_F(PublishedLayout, MovedPrefixes) {
  FolderModel files = as_folder(small(2));
  replace_in_names(files.tensors, "language_model.", "language_model.language_model.language_model.");
  replace_in_names(files.tensors, "model.visual.", "model.language_model.visual.");
  replace_in_names(files.tensors, "mtp.", "model.language_model.mtp.");
  replace_in_names(files.tensors, "lm_head.", "language_model.lm_head.");
  replace_in_names(files.tensors, "experts.gate_up_proj", "experts.gate_up_proj.weight");
  replace_in_names(files.tensors, "experts.down_proj", "experts.down_proj.weight");
  expect_weights(files.write(folder_.path()), as_folder(small(2)));
  files.tensors["lm_head.weight"] = files.tensors["language_model.lm_head.weight"];
  EXPECT_THAT(file_error([&] { open(files); }), HasSubstr("lm_head.weight appears under two prefixes"));
}

TEST_F(PublishedLayout, MlxIsRefusedByEachOfItsMarks) {
  std::vector marked(3, as_folder(small(0)));
  replace_in_names(marked[0].tensors, "model.language_model.", "language_model.model.");
  marked[1].tensors["model.language_model.layers.0.linear_attn.conv1d.weight"].shape = {512, 4, 1};
  marked[2].outer_settings["quantization"] = R"({"group_size": 64, "bits": 4})";
  for (const FolderModel& files : marked) EXPECT_THAT(file_error([&] { open(files); }), HasSubstr("MLX"));
}

TEST_F(PublishedLayout, WhatWouldChangeTheMathematicsIsRefusedByName) {
  for (const char* key : {"prism.hadamard.block_size", "qwen35moe.final_logit_softcapping", "qwen35moe.novelty",
                          "qwen35moe.rope.scaling.factor", "qwen35moe.expert_gating_func"}) {
    EXPECT_THAT(with_key(key, 2), HasSubstr(key));
  }
  EXPECT_THAT(with_key("qwen35moe.attention.causal", false), HasSubstr("attention.causal is false"));
  EXPECT_THAT(with_key("general.type", std::string("adapter")), HasSubstr("LoRA"));
  for (const char* key : {"general.url", "quantize.imatrix.file", "mradermacher.quantize_version"}) {
    EXPECT_EQ(with_key(key, std::string("x")), "");
  }
  for (const char* key : {"final_logit_softcapping", "sliding_window", "residual_multiplier", "decoder_sparse_step"}) {
    EXPECT_THAT(with_setting(key, "2"), HasSubstr(key));
    EXPECT_EQ(with_setting(key, "null"), "");
  }
  EXPECT_THAT(with_setting("rope_parameters", R"({"rope_type": "yarn", "factor": 2, "mscale": 1})"),
              HasSubstr("mscale"));
  EXPECT_THAT(with_setting("rope_parameters", R"({"rope_type": "default", "factor": 4})"),
              HasSubstr("is not \"yarn\""));
  for (const char* key : {"unsloth_version", "_attn_implementation", "attention_dropout", "router_aux_loss_coef"}) {
    EXPECT_EQ(with_setting(key, "1"), "");
  }
  folder_.write("rotation.png", "");
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors", "hadamard_packing.json"}) {
    const fs::path file = folder_.write(name, "{}");
    EXPECT_THAT(with_setting("use_cache", "true"), HasSubstr(name));
    fs::remove(file);
  }
  EXPECT_EQ(with_setting("use_cache", "true"), "");
}

TEST_F(PublishedLayout, YarnFromTheFileOrTheFlagHasTransformersAnglesAtTheLastPosition) {
  FolderModel files = as_folder(small(0));
  files.settings["max_position_embeddings"] = "262144";
  const ModelConfig by_flag = open(files, 4).config();
  files.outer_settings["rope_scaling"] = R"({"rope_type": "yarn", "factor": 4.0})";
  EXPECT_THAT(file_error([&] { open(files); }), HasSubstr("outside text_config"));
  files.outer_settings.erase("rope_scaling");
  files.settings["rope_parameters"] =
      R"({"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 262144})";
  const std::vector<float> expected = decoded(Safetensors("tests/data/logits").tensors().at("far_cos_sin"));
  for (const ModelConfig& config : {by_flag, open(files).config()}) {
    EXPECT_EQ(config.context, 1 << 20);
    const std::vector<float> frequencies = config.rope.frequencies(64);
    for (int pair = 0; pair < 32; ++pair) {
      const float angle = 1'009'999.0F * frequencies[pair];
      EXPECT_NEAR(std::cos(angle) * config.rope.scale(), expected[pair], 2e-4) << pair;
      EXPECT_NEAR(std::sin(angle) * config.rope.scale(), expected[32 + pair], 2e-4) << pair;
    }
  }
  const ModelConfig off = open(files, 1).config();
  EXPECT_EQ(off.context, 262'144);
  EXPECT_EQ(off.rope.scale(), 1);
  EXPECT_EQ(off.rope.frequencies(64), Rope{.base = 1e7}.frequencies(64));
}

TEST_F(PublishedLayout, PaddingIsNoPartOfTheVocabulary) {
  EXPECT_EQ(Tokenizer(read_vocabulary(Gguf("tests/data/pocket/pocket-Q4_K_M.gguf"))).size(), 4073);
  const GgufValues values = {{"tokenizer.ggml.model", std::string("gpt2")},
                             {"tokenizer.ggml.pre", std::string("qwen35")},
                             {"tokenizer.ggml.tokens", std::vector<std::string>{"a", "[PAD]", "[PAD0]", "[PAD1]"}},
                             {"tokenizer.ggml.token_type", std::vector{1, 4, 4, 4}}};
  EXPECT_THAT(read_vocabulary(Gguf(folder_.write("v.gguf", gguf_bytes(values, {})))).tokens,
              testing::ElementsAre("a", "[PAD]"));
}

TEST_F(PublishedLayout, DraftsWithAWindowOnEveryLayer) {
  const fs::path drafts = "tests/data/drafts/random";
  std::string config(MappedFile(drafts / "dflash/config.json").text());
  config.insert(config.find("\"block_size\""), R"("use_swa": true, "swa_window_size": 24, )");
  for (std::size_t at = 0; (at = config.find("sliding_attention")) != std::string::npos;) config.replace(at, 7, "full");
  folder_.write("config.json", config);
  fs::copy(drafts / "dflash/model.safetensors", folder_.path());
  const DraftCheckpoint draft(folder_.path(), Checkpoint(drafts / "target").config());
  for (const ops::BlockMask& mask : draft.config().layers) {
    EXPECT_EQ(mask.window, 24);
    EXPECT_FALSE(mask.causal);
  }
}

TEST_F(PublishedLayout, DraftsInNvfp4) {
  const Checkpoint target("tests/data/drafts/random/target");
  const fs::path file = folder_.write("draft.gguf", [] {
    // The fixture's keys, with each layer's keys and values as NVFP4 blocks of ones and a scale of their own.
    const Gguf plain("tests/data/drafts/random/dflash.gguf");
    GgufValues values{{"general.architecture", std::string("dflash")}};
    for (const std::string_view key : plain.keys()) {
      if (key.ends_with("_layers")) {
        const auto taps = plain.integers(key);
        values[std::string(key)] = std::vector<int>(taps.begin(), taps.end());
      } else if (key.ends_with("count") || key.ends_with("count_kv") || key.ends_with("_length") ||
                 key.ends_with("_id")) {
        values[std::string(key)] = static_cast<int>(plain.integer(key).value());
      }
    }
    FileTensors tensors;
    for (const auto& [name, tensor] : plain.tensors()) {
      tensors[name] = encoded_tensor(WeightType::F32, tensor.shape, decoded(tensor));
      if (!name.ends_with("attn_k.weight") && !name.ends_with("attn_v.weight")) continue;
      tensors[name] = {"NVFP4", tensor.shape, ""};
      for (int i = 0; i < tensor.shape[0] * tensor.shape[1] / 64; ++i) {
        tensors[name].bytes.append(4, 0x38).append(32, 0x22);
      }
      tensors[name.substr(0, name.rfind('.')) + ".scale"] = encoded_tensor(WeightType::F32, {1}, std::array{0.25F});
    }
    return gguf_bytes(values, tensors);
  }());
  const DraftCheckpoint draft(file, target.config());
  EXPECT_THAT(TensorTable(draft).values(Tensor::Value), testing::Each(0.25F));
  const auto device = ops::open_cpu({.threads = 1});
  EXPECT_NE(Model(target, *device, {.max_prefill_rows = 64, .draft = &draft}).block_draft(), nullptr);
}

TEST_F(PublishedLayout, ADevicesLimitsAreRefusedBeforeLoading) {
  struct Limited : FaultyDevice {
    Limited() : FaultyDevice(ops::open_cpu({.threads = 1}), "", 0) {}
    [[nodiscard]] ops::DeviceTraits traits() const override { return {.max_query_group = 2, .max_vocabulary = 150}; }
  } device;
  const auto refusal = [&](int heads, int token_count) {
    TestModel model = small(0);
    model.heads = heads;
    return file_error([&] { Model::sizes(open(as_gguf(model)), device, {.token_count = token_count}); });
  };
  EXPECT_EQ(refusal(2, 150), "");
  EXPECT_THAT(refusal(3, 150), HasSubstr("3 query heads for each KV head"));
  EXPECT_THAT(refusal(2, 0), HasSubstr("200 tokens"));
}

}  // namespace
}  // namespace outrider
