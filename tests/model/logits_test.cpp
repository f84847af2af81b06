// The forward pass against what transformers computed (tests/data/logits).
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <tuple>

#include "formats/generic_row.h"
#include "model/rank_script.h"
#include "model/sequence.h"
#include "model/test_models.h"
#include "ops/faulty_device.h"

namespace outrider {
namespace {

// Of the worst row. The CPU rounds only the key-value cache to FP16, and the GPU every matrix input too.
constexpr double kCpuTolerance = 5e-4;
constexpr double kGpuTolerance = 5e-3;

constexpr std::array kPromptCuts = {64, 192, 200};
constexpr std::array kTreeCuts = {201, 204, 220, 221, 224};

std::vector<float> oracle(const std::string& name) {
  static const Safetensors kFile("tests/data/logits");
  return decoded(kFile.tensors().at(name));
}

Tokens oracle_integers(const std::string& name) {
  const std::vector<float> values = oracle(name);
  return {values.begin(), values.end()};
}

void append(Rows& rows, const Rows& more) { rows.insert(rows.end(), more.begin(), more.end()); }

Rows run_target(Sequence& sequence, std::span<const TokenId> tokens) {
  Rows logits;
  for (const int end : kPromptCuts) append(logits, sequence.prompt(tokens.first(end).subspan(logits.size())));
  for (const int end : kTreeCuts) append(logits, sequence.decode(tokens.first(end).subspan(logits.size())));
  return logits;
}

// `rows` has one for each position; empty ones are passed over.
double worst_error(const Rows& rows, const std::string& name) {
  const std::vector<float> expected = oracle(name);
  const Tokens positions = oracle_integers("positions");
  const std::size_t width = expected.size() / positions.size();
  double worst = 0;
  int compared = 0;
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const std::vector<float>& row = rows.at(positions[i]);
    if (row.empty()) continue;
    worst = std::max(worst, relative_error(row, std::span(expected).subspan(i * width, width)));
    ++compared;
  }
  EXPECT_GE(compared, 30);
  fmt::print("{}: the worst of {} rows is off by {:.2e}\n", name, compared, worst);
  return worst;
}

void compare_with_transformers(const Checkpoint& checkpoint, const TestModel& shape, ops::Device& device) {
  Model model(checkpoint, device, kTestOptions);
  Sequence sequence(model, device);
  const double tolerance = device.traits().asynchronous ? kGpuTolerance : kCpuTolerance;
  EXPECT_LT(worst_error(run_target(sequence, oracle_integers(shape.name + ".tokens")), shape.name + ".logits"),
            tolerance);
  EXPECT_LT(sequence.confidence_error(), 1e-4);

  ASSERT_EQ(model.has_mtp(), shape.mtp);
  if (!shape.mtp) return;
  // Steps of both kinds, with and without draws.
  sequence.fill_mtp(ops::StepKind::Prefill, 0, 64);
  Rows states(64);
  append(states, sequence.draft(ops::StepKind::Prefill, 64, 192));
  sequence.fill_mtp(ops::StepKind::Prefill, 192, 200);
  sequence.fill_mtp(ops::StepKind::Tree, 200, 203);
  states.resize(203);
  for (const int end : {204, 220, 224}) {
    append(states, sequence.draft(ops::StepKind::Tree, static_cast<int>(states.size()), end));
  }
  EXPECT_LT(worst_error(states, shape.name + ".mtp"), tolerance);
}

// MTP's logits after the target's states, and then after its own. The last shortlist has the model's own LM head.
void compare_drafts_with_transformers(const Checkpoint& checkpoint, bool each_stream, ops::Device& device) {
  constexpr int kDeep = 220;
  ModelConfig config = checkpoint.config();
  config.mtp_norms_each_stream = each_stream;
  ModelOptions options = kTestOptions;
  options.min_shortlist = 0;
  options.whole_draft_head = false;
  Model model(checkpoint.with_config(config), device, options);
  Sequence sequence(model, device);
  sequence.use_shortlist(model.shortlists().count() - 1);
  const Tokens tokens = oracle_integers("qwen4.tokens");
  run_target(sequence, tokens);

  sequence.fill_mtp(ops::StepKind::Prefill, 0, 64);
  Rows logits(64);
  for (const int end : {200, 204, kDeep}) {
    const int begin = static_cast<int>(logits.size());
    sequence.draft(begin == 64 ? ops::StepKind::Prefill : ops::StepKind::Tree, begin, end);
    for (int draw = 0; draw < end - begin; ++draw) logits.push_back(model.logits(draw));
  }
  logits.resize(tokens.size());
  const std::string suffix = each_stream ? "_each" : "";
  const double tolerance = device.traits().asynchronous ? kGpuTolerance : kCpuTolerance;
  EXPECT_LT(worst_error(logits, "qwen4.mtp_logits" + suffix), tolerance);

  const std::vector<float> deep = oracle("qwen4.mtp_deep" + suffix);
  const std::size_t width = config.vocabulary;
  for (int position = kDeep; position < std::ssize(tokens); ++position) {
    sequence.draft_on(tokens[position], position);
    EXPECT_LT(relative_error(model.logits(0), std::span(deep).subspan((position - kDeep) * width, width)), tolerance);
  }
}

using Case = std::tuple<std::string, std::string, std::string>;  // device, format, model

class Transformers : public DeviceTest, public testing::WithParamInterface<Case> {
 protected:
  void SetUp() override { open_device(std::get<0>(GetParam())); }
};

TEST_P(Transformers, GivesTheSameLogitsAndMtpStates) {
  const auto& [device, format, name] = GetParam();
  const TemporaryFolder folder;
  const TestModel& shape = test_model(name);
  const Checkpoint checkpoint(format == "gguf" ? as_gguf(shape).write(folder.path())
                                               : as_folder(shape).write(folder.path()));
  compare_with_transformers(checkpoint, shape, *device_);
}

INSTANTIATE_TEST_SUITE_P(, Transformers,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Values("safetensors", "gguf"),
                                          testing::Values("dense", "moe", "llama", "moe_outliers", "llama_outliers",
                                                          "yarn", "next", "qwen4")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param) + "_" +
                                  std::get<2>(test.param);
                         });

// A GGUF cannot say that DeltaNet's gate is SiLU.
INSTANTIATE_TEST_SUITE_P(Dense, Transformers,
                         testing::Combine(testing::Values("cpu", "cuda"), testing::Values("safetensors"),
                                          testing::Values("qwen4_dense")),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<2>(test.param); });

class StreamDrafts : public DeviceTest, public testing::WithParamInterface<std::tuple<std::string, bool>> {
 protected:
  void SetUp() override { open_device(std::get<0>(GetParam())); }
};

TEST_P(StreamDrafts, GiveTransformersLogitsAtEveryDepth) {
  const TemporaryFolder folder;
  compare_drafts_with_transformers(Checkpoint(as_gguf(test_model("qwen4")).write(folder.path())),
                                   std::get<1>(GetParam()), *device_);
}

INSTANTIATE_TEST_SUITE_P(, StreamDrafts, testing::Combine(testing::Values("cpu", "cuda"), testing::Bool()),
                         [](const auto& test) {
                           return std::get<0>(test.param) + (std::get<1>(test.param) ? "_norm_each" : "_norm_all");
                         });

class PlantedError : public DeviceTest, public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override { open_device(std::get<0>(GetParam())); }
};

// The error is twice the tolerance: 0.1% on the CPU, and 1% on a GPU, which rounds every GEMM's inputs to FP16.
TEST_P(PlantedError, FailsTheComparisonWithTransformers) {
  const auto& [kind, fault] = GetParam();
  const TemporaryFolder folder;
  const TestModel& shape = test_model(fault == "Experts" ? "moe" : "dense");
  const Checkpoint checkpoint(as_folder(shape).write(folder.path()));
  FaultyDevice device(std::move(device_), fault,
                      static_cast<float>(2 * (kind == "cpu" ? kCpuTolerance : kGpuTolerance)));
  EXPECT_EQ(finds_a_difference([&] { compare_with_transformers(checkpoint, shape, device); }), fault != "None");
}

INSTANTIATE_TEST_SUITE_P(, PlantedError,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("None", "Embed", "MtpInput", "Project", "ProjectGated",
                                                          "ProjectResidual", "Attention", "DeltaRule", "Experts",
                                                          "LmHead", "Sample")),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

using PlantedStreamError = PlantedError;

// The error is 1% on the CPU and 10% on a GPU, since most of these pass through a sigmoid, which damps it.
TEST_P(PlantedStreamError, FailsTheComparisonWithTransformers) {
  const auto& [kind, fault] = GetParam();
  const TemporaryFolder folder;
  const TestModel& shape = test_model("qwen4");
  const Checkpoint checkpoint(as_folder(shape).write(folder.path()));
  FaultyDevice device(std::move(device_), fault,
                      static_cast<float>(20 * (kind == "cpu" ? kCpuTolerance : kGpuTolerance)));
  EXPECT_EQ(finds_a_difference([&] { compare_with_transformers(checkpoint, shape, device); }), fault != "None");
}

INSTANTIATE_TEST_SUITE_P(, PlantedStreamError,
                         testing::Combine(testing::Values("cpu", "cuda"),
                                          testing::Values("None", "UpdateStreams", "MixerDown", "MixerUp",
                                                          "MixerInject", "StreamsHead", "MtpStreams", "NgramGate",
                                                          "NgramValue", "NgramConvolution", "SparseAttention",
                                                          "Indexer")),
                         [](const auto& test) { return std::get<0>(test.param) + "_" + std::get<1>(test.param); });

// Replaces a matrix by random codes in one of the published forms, and gives the floats that they stand for.
FileTensor quantise(FileTensors& tensors, const std::string& name, const std::string& form, std::mt19937& random) {
  const std::vector<std::int64_t> shape = tensors.extract(name).mapped().shape;
  const std::int64_t rows = shape[0];
  const std::int64_t columns = shape[1];
  const bool is_fp4 = form.ends_with("nvfp4");
  const std::int64_t group = is_fp4 ? 16 : form == "mxfp8" ? 32 : 128;
  const std::int64_t height = form == "fp8" ? 128 : 1;
  const std::vector<std::int64_t> grid{(rows + height - 1) / height, (columns + group - 1) / group};
  const float factor = std::ldexp(1.0F, -13 - static_cast<int>(random() % 2));
  std::string scale_bytes(grid[0] * grid[1], 0);
  std::vector<float> scales;
  for (char& byte : scale_bytes) {
    const int code = static_cast<int>(is_fp4 ? 112 + random() % 8 : 116 + random() % 2);
    byte = static_cast<char>(code);
    scales.push_back(is_fp4 ? float_from_e4m3(code) * factor : std::ldexp(1.0F, code - 127));
  }
  std::string codes(is_fp4 ? rows * columns / 2 : rows * columns, 0);
  std::vector<float> values;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    const unsigned code = is_fp4 ? random() % 16 : random() % 127 + random() % 2 * 128;
    codes[is_fp4 ? i / 2 : i] |= static_cast<char>(is_fp4 ? code << (i % 2 * 4) : code);
    values.push_back((is_fp4 ? code_value<generic::Nvfp4>(code) / 2 : float_from_e4m3(code)) *
                     scales[i / columns / height * grid[1] + i % columns / group]);
  }
  const std::string stem = name.substr(0, name.rfind("weight"));
  const auto scalar = [](float value) { return encoded_tensor(WeightType::F32, {}, std::array{value}); };
  if (is_fp4) {
    const bool packed = form == "packed_nvfp4";
    tensors[packed ? name + "_packed" : name] = {"U8", {rows, columns / 2}, codes};
    tensors[name + "_scale"] = {"F8_E4M3", grid, scale_bytes};
    tensors[name + (packed ? "_global_scale" : "_scale_2")] = scalar(packed ? 1 / factor : factor);
    tensors[stem + (packed ? "input_global_scale" : "input_scale")] = scalar(3);
  } else {
    tensors[name] = {"F8_E4M3", shape, codes};
    if (form == "fp8") tensors[name + "_scale_inv"] = encoded_tensor(WeightType::BF16, grid, scales);
    if (form == "mxfp8") tensors[name + "_scale"] = {"U8", grid, scale_bytes};
  }
  return encoded_tensor(WeightType::F32, shape, values);
}

// The same for 4-bit integers with zero points: GPTQ's first version in groups of 128 with FP16 scales, or
// compressed-tensors in groups of 32 with BF16 scales. Each stores the transpose of the other's three tensors.
FileTensor quantise_to_integers(FileTensors& tensors, const std::string& name, bool is_gptq, std::mt19937& random) {
  const std::vector<std::int64_t> shape = tensors.extract(name).mapped().shape;
  const std::int64_t rows = shape[0];
  const std::int64_t columns = shape[1];
  const std::int64_t group = is_gptq ? 128 : 32;
  const std::int64_t groups = (columns + group - 1) / group;
  const std::int64_t row_words = (rows + 7) / 8;
  const auto oriented = [&](std::int64_t down, std::int64_t across) {
    return is_gptq ? std::vector{across, down} : std::vector{down, across};
  };
  std::vector<std::uint32_t> codes(rows * columns / 8);
  std::vector<std::uint32_t> zeros(row_words * groups);
  std::vector<float> scales(rows * groups);
  std::vector<float> values;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t g = 0; g < groups; ++g) {
      const float scale = std::ldexp(static_cast<float>(128 + random() % 128), -14);
      const int zero = 7 + static_cast<int>(random() % 2);
      scales[is_gptq ? g * rows + row : row * groups + g] = scale;
      zeros[is_gptq ? g * row_words + row / 8 : row / 8 * groups + g] |= (zero - (is_gptq ? 1U : 0U)) << (row % 8 * 4);
      for (std::int64_t column = g * group; column < std::min(columns, (g + 1) * group); ++column) {
        const std::uint32_t code = random() % 16;
        codes[is_gptq ? column / 8 * rows + row : (row * columns + column) / 8] |= code << (column % 8 * 4);
        values.push_back(scale * static_cast<float>(static_cast<int>(code) - zero));
      }
    }
  }
  const auto bytes_of = [](const auto& list) {
    return std::string(reinterpret_cast<const char*>(list.data()), std::span(list).size_bytes());
  };
  const std::string stem = name.substr(0, name.rfind("weight"));
  tensors[stem + (is_gptq ? "qweight" : "weight_packed")] = {"I32", oriented(rows, columns / 8), bytes_of(codes)};
  tensors[stem + (is_gptq ? "qzeros" : "weight_zero_point")] = {"I32", oriented(row_words, groups), bytes_of(zeros)};
  tensors[stem + (is_gptq ? "scales" : "weight_scale")] =
      encoded_tensor(is_gptq ? WeightType::F16 : WeightType::BF16, oriented(rows, groups), scales);
  if (!is_gptq) tensors[stem + "weight_shape"] = {"I64", {2}, bytes_of(shape)};
  return encoded_tensor(WeightType::F32, shape, values);
}

class QuantisedFolder : public DeviceTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { open_device(GetParam()); }

  Rows logits_and_mtp_states(const FolderModel& files) {
    open_device(GetParam());  // a device serves one model
    const TemporaryFolder folder;
    Model model(Checkpoint(files.write(folder.path())), *device_, kTestOptions);
    Sequence sequence(model, *device_);
    const Tokens tokens = oracle_integers("moe.tokens");
    Rows rows = sequence.prompt(std::span(tokens).first(16));
    append(rows, sequence.decode(std::span(tokens).subspan(16, 5)));
    sequence.fill_mtp(ops::StepKind::Prefill, 0, 16);
    append(rows, sequence.draft(ops::StepKind::Tree, 16, 20));
    return rows;
  }

  // Each rank assembles only its own rows, which need not begin a block of scales or a word of zero points.
  void expect_the_same_on_two_ranks(const FolderModel& files) {
    const TemporaryFolder folder;
    const Checkpoint checkpoint(files.write(folder.path()));
    const auto open = [&] {
      open_device(GetParam());
      return std::move(device_);
    };
    const Transcript expected = run_script(checkpoint, kScriptOptions, open);
    EXPECT_EQ(differences(run_script(checkpoint, kScriptOptions, open, Split::Tensors, 2), expected), "");
  }
};

TEST_P(QuantisedFolder, RunsLikeTheFloatsThatItStandsFor) {
  for (const auto& [feed_forward, others] : {std::pair{"nvfp4", "fp8"}, {"mxfp8", "packed_nvfp4"}}) {
    // Every expert is chosen, so that rounding cannot change the routing.
    FolderModel plain = as_folder({.heads = 2, .kv_heads = 1, .value_heads = 2, .experts = 2, .mtp = true});
    unstack_experts(plain);
    FolderModel quantised = plain;
    quantised.outer_settings["quantization_config"] = R"({"quant_method": "modelopt"})";
    std::mt19937 random(1);
    for (auto& [name, tensor] : plain.tensors) {
      if (!name.ends_with("_proj.weight") && !name.ends_with("_qkv.weight") && name != "lm_head.weight" &&
          name != "mtp.fc.weight")
        continue;
      tensor =
          quantise(quantised.tensors, name, name.find(".mlp.") != std::string::npos ? feed_forward : others, random);
    }
    const Rows expected = logits_and_mtp_states(plain);
    const Rows actual = logits_and_mtp_states(quantised);
    expect_the_same_on_two_ranks(quantised);
    double worst = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) worst = std::max(worst, relative_error(actual[i], expected[i]));
    fmt::print("{} with {}: the worst of {} rows is off by {:.2e}\n", feed_forward, others, expected.size(), worst);
    // NVFP4 experts take 8-bit inputs.
    EXPECT_LT(worst, feed_forward == std::string("nvfp4") ? 0.01 : kGpuTolerance);
  }
}

TEST_P(QuantisedFolder, IntegersRunLikeTheFloatsThatTheyStandFor) {
  for (const auto& [method, experts] : {std::pair<std::string, int>{"gptq", 2}, {"compressed-tensors", 0}}) {
    FolderModel plain = as_folder({.heads = 2, .kv_heads = 1, .value_heads = 2, .experts = experts, .mtp = true});
    unstack_experts(plain);
    FolderModel quantised = plain;
    quantised.outer_settings["quantization_config"] = fmt::format(R"({{"quant_method": "{}"}})", method);
    std::mt19937 random(1);
    for (auto& [name, tensor] : plain.tensors) {
      const bool is_linear = name.find("_proj") != std::string::npos || name == "lm_head.weight";
      if (is_linear || (method != "gptq" && name.ends_with("embed_tokens.weight"))) {
        tensor = quantise_to_integers(quantised.tensors, name, method == "gptq", random);
      }
    }
    const Rows expected = logits_and_mtp_states(plain);
    const Rows actual = logits_and_mtp_states(quantised);
    expect_the_same_on_two_ranks(quantised);
    double worst = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) worst = std::max(worst, relative_error(actual[i], expected[i]));
    fmt::print("{}: the worst of {} rows is off by {:.2e}\n", method, expected.size(), worst);
    // Quantised routed experts take 8-bit inputs.
    EXPECT_LT(worst, experts > 0 ? 0.015 : kGpuTolerance);
  }
}

INSTANTIATE_TEST_SUITE_P(, QuantisedFolder, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

class Pocket : public DeviceTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override { open_device(GetParam()); }
};

// The other GGUF files here come from our own reading of the converter. This one comes from the converter.
TEST_P(Pocket, QuantisedGgufStaysCloseToTransformersOnTheOriginal) {
  Model model(Checkpoint("tests/data/pocket/pocket-Q4_K_M.gguf"), *device_, kTestOptions);
  Sequence sequence(model, *device_);
  const Tokens tokens = oracle_integers("pocket.tokens");
  Rows logits = sequence.prompt(std::span(tokens).first(80));
  while (logits.size() < tokens.size()) {
    append(logits,
           sequence.decode(std::span(tokens).subspan(logits.size(), std::min(4UL, tokens.size() - logits.size()))));
  }
  const Tokens best = oracle_integers("pocket.best");
  const std::vector<float> logprobs = oracle("pocket.logprobs");
  const std::size_t kept = best.size() / tokens.size();
  double distance = 0;
  for (std::size_t row = 0; row < tokens.size(); ++row) {
    double total = 0;
    for (const double logit : logits[row]) total += std::exp(logit);
    for (std::size_t i = row * kept; i < (row + 1) * kept; ++i) {
      distance += std::abs((std::exp(logits[row][best[i]]) / total) - std::exp(logprobs[i])) / tokens.size();
    }
  }
  fmt::print("the likeliest tokens' probabilities differ by {:.4f} a row\n", distance);
  EXPECT_LT(distance, 0.06);
}

INSTANTIATE_TEST_SUITE_P(, Pocket, testing::Values("cpu", "cuda"), [](const auto& test) { return test.param; });

}  // namespace
}  // namespace outrider
