// The published forms of Qwen3.8-Flash-Next, its relatives and Qwen3-Next, and what is refused.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <numeric>
#include <random>
#include <utility>

#include "formats/codecs.h"
#include "formats/companions.h"
#include "model/checkpoint/checkpoint.h"
#include "model/checkpoint/tensor_table.h"
#include "model/test_models.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using Values = std::vector<float>;

const std::string kHash = "model.language_model.layers.1.ple.ple_embedding.";
const std::string kTable = kHash + "ngram_embedding.";
constexpr int kShardRows = kTestTableRows / kTestTableShards;

// With one key head, both formats have the value heads in one order.
const TestModel kSmall{.width = 32,
                       .heads = 2,
                       .kv_heads = 1,
                       .key_heads = 1,
                       .value_heads = 2,
                       .experts = 2,
                       .mtp = true,
                       .streams = 4,
                       .stream_rank = 32,
                       .ngram_layer = 1};

Values table_values(const RowTable& table) {
  std::vector<std::int64_t> rows(table.rows());
  std::iota(rows.begin(), rows.end(), 0);
  Values values(rows.size() * table.columns());
  table.request(rows);
  table.read(rows, values);
  return values;
}

Values table_values(const Checkpoint& checkpoint) { return table_values(TensorTable(checkpoint).ngram_table(1)); }

std::vector<Values> weights_of(const Checkpoint& checkpoint) {
  TensorTable table(checkpoint);
  std::vector<Values> all;
  for (int layer = 0; layer < std::ssize(checkpoint.layout().layers); ++layer) {
    for (int index = 0; index < static_cast<int>(Tensor::ContextInput); ++index) {
      const auto tensor = static_cast<Tensor>(index);
      const bool is_half = tensor == Tensor::MtpTokenInput || tensor == Tensor::MtpHiddenInput;
      if (table.has(tensor, layer) && !is_half) all.push_back(table.values(tensor, layer));
    }
  }
  return all;
}

// What the loader makes of a matrix with its scales apart. The codecs' tests compare that with the forms' own
// libraries.
Values assembled(const StoredTensors& tensors, const std::string& name, int first = 0) {
  const ScaledTensor tensor = find_scaled("", tensors, name).value();
  const int rows = static_cast<int>(tensor.shape[0]) - first;
  const std::size_t columns = tensor.shape[1];
  const std::size_t stride = row_bytes(tensor.type, columns);
  std::vector<std::byte> bytes(rows * stride);
  assemble("", std::array{ScaledRows{tensor, first, rows}}, bytes.data());
  Values values(rows * columns);
  for (int row = 0; row < rows; ++row) {
    decode_weights(tensor.type, std::span(bytes).subspan(row * stride, stride),
                   std::span(values).subspan(row * columns, columns));
  }
  return values;
}

// No byte is E4M3's "not a number", and no two make an infinite FP16.
std::string random_bytes(std::size_t count, std::mt19937& random, unsigned signs = 128) {
  std::string bytes(count, 0);
  for (char& byte : bytes) byte = static_cast<char>((random() % 120) | (random() & signs));
  return bytes;
}

StoredTensor view(const FileTensor& tensor, std::optional<WeightType> type = {}) {
  return {type, tensor.type, tensor.shape, std::as_bytes(std::span(tensor.bytes))};
}

void rename(FileTensors& tensors, const std::string& from, const std::string& to) {
  tensors[to] = tensors.extract(from).mapped();
}

class Qwen4Files : public testing::Test {
 protected:
  template <typename Files>
  Checkpoint open(const Files& files) {
    return Checkpoint(files.write(folder_.path() / std::to_string(++count_)));
  }
  template <typename Files>
  std::string refusal(const Files& files) {
    return file_error([&] { open(files); });
  }

  TemporaryFolder folder_;
  int count_ = 0;
  std::mt19937 random_{1};
  FolderModel files_ = as_folder(kSmall);
  GgufModel gguf_ = as_gguf(kSmall);
};

TEST_F(Qwen4Files, BothFormatsGiveTheSameModel) {
  const Checkpoint folder = open(files_);
  const Checkpoint gguf = open(gguf_);
  EXPECT_TRUE(weights_of(folder) == weights_of(gguf));
  EXPECT_TRUE(table_values(folder) == table_values(gguf));
  for (const ModelConfig& config : {folder.config(), gguf.config()}) {
    EXPECT_EQ(config.ngram.layer, 1);
    EXPECT_EQ(config.ngram.multipliers.at(0), 23'703'573'157'769);
    EXPECT_EQ(config.ngram.head_offsets.at(3), 311);
    EXPECT_TRUE(config.delta.sigmoid_gate && config.has_mtp && config.mtp_has_indexer);
  }
}

TEST_F(Qwen4Files, AttentionStaysSparseWhereTheConverterLostTheRatios) {
  const auto says_so = testing::Contains(HasSubstr("blocks of 4 are used"));
  EXPECT_THAT(open(gguf_).notes(), testing::Not(says_so));
  for (const int of_mtp : {4, 0}) {
    gguf_.values["qwen4exp.attention.compress_ratios"] = std::vector{0, 0, 0, 0, of_mtp};
    EXPECT_THAT(open(gguf_).notes(), says_so);
    EXPECT_TRUE(TensorTable(open(gguf_)).has(Tensor::IndexQuery, 3));
  }
}

TEST_F(Qwen4Files, TheRelativesHaveTheDefaultsOfTransformers) {
  TestModel model = kSmall;
  model.index_head_size = 256;
  model.ngram_layer = -1;
  for (const auto& [type, heads] : {std::pair{"qwen4_moe", 4}, {"qwen4", 16}}) {
    model.index_heads = heads;
    model.experts = heads == 4 ? 2 : 0;
    FolderModel files = as_folder(model);
    files.outer_settings["model_type"] = fmt::format("\"{}\"", type);
    std::erase_if(files.settings, [](const auto& entry) { return entry.first.starts_with("indexer_"); });
    files.settings.erase("output_gate_type");
    files.settings["layer_types"] =
        R"(["linear_attention", "linear_attention", "linear_attention", "indexed_attention"])";
    const ModelConfig config = open(files).config();
    EXPECT_EQ(config.indexer.budget, 2048);
    EXPECT_FALSE(config.delta.sigmoid_gate);
  }
}

TEST_F(Qwen4Files, AnFp8TableHasOneScale) {
  FileTensor whole{"F8_E4M3", {kTestTableRows, kTestTableColumns}};
  for (int shard = 0; shard < kTestTableShards; ++shard) {
    FileTensor& codes = files_.tensors[fmt::format("{}shard_{}.weight", kTable, shard)];
    codes = {"F8_E4M3", codes.shape, random_bytes(codes.bytes.size() / 2, random_)};
    whole.bytes += codes.bytes;
  }
  EXPECT_THAT(refusal(files_), HasSubstr("ngram_embedding.weight_scale is missing"));
  const FileTensor scale = encoded_tensor(WeightType::F32, {1}, std::array{0.125F});
  files_.tensors[kTable + "weight_scale"] = encoded_tensor(WeightType::BF16, {}, std::array{0.125F});
  files_.settings["ple_embedding_dtype"] = R"("float8_e4m3fn")";
  const Values expected =
      assembled({{"t.weight", view(whole)}, {"t.weight_scale", view(scale, WeightType::F32)}}, "t.weight");
  EXPECT_TRUE(table_values(open(files_)) == expected);

  whole.type = "FP8";
  gguf_.tensors["per_layer_token_embd.weight"] = whole;
  gguf_.tensors["per_layer_token_embd.scale"] = scale;
  EXPECT_TRUE(table_values(open(gguf_)) == expected);
}

TEST_F(Qwen4Files, AnNvfp4TableHasItsCodesAndScalesApart) {
  FileTensor codes{"U8", {kTestTableRows, kTestTableColumns / 2}};
  FileTensor scales{"F8_E4M3", {kTestTableRows, kTestTableColumns / 16}};
  for (int shard = 0; shard < kTestTableShards; ++shard) {
    for (const auto& [part, whole] : {std::pair{"weight", &codes}, {"weight_scale", &scales}}) {
      const std::string bytes = random_bytes(kShardRows * whole->shape[1], random_, whole == &codes ? 255 : 0);
      files_.tensors[fmt::format("{}shard_{}.{}", kTable, shard, part)] = {
          whole->type, {kShardRows, whole->shape[1]}, bytes};
      whole->bytes += bytes;
    }
  }
  const FileTensor& factor = files_.tensors[kTable + "weight_scale_2"] =
      encoded_tensor(WeightType::F32, {}, std::array{0.25F});
  const StoredTensors plain{
      {"t.weight", view(codes)}, {"t.weight_scale", view(scales)}, {"t.weight_scale_2", view(factor, WeightType::F32)}};
  EXPECT_TRUE(table_values(open(files_)) == assembled(plain, "t.weight"));
}

TEST_F(Qwen4Files, AGgufTableOfBlocksOutlivesItsCheckpoint) {
  for (const WeightType type : {WeightType::IQ4_NL, WeightType::Q8_0}) {
    FileTensor& stored = gguf_.tensors["per_layer_token_embd.weight"];
    stored.type = type_name(type);
    stored.bytes = random_bytes(kTestTableRows * row_bytes(type, kTestTableColumns), random_);
    const RowTable table = TensorTable(open(gguf_)).ngram_table(1);
    EXPECT_EQ(table.bytes(), stored.bytes.size());
    EXPECT_TRUE(table_values(table) == decoded(view(stored, type)));
  }
}

// The file is nearly all a hole.
TEST_F(Qwen4Files, TheLastRowOfATableOfTheRealSizeIsFound) {
  constexpr std::int64_t kRows = 2'500'012;
  constexpr std::int64_t kBytes = kRows * kTestTableColumns;
  std::string header = R"({"t.weight_scale": {"dtype": "BF16", "shape": [], "data_offsets": [0, 2]})";
  for (int shard = 0; shard < 128; ++shard) {
    header +=
        fmt::format(R"(, "t.shard_{}.weight": {{"dtype": "F8_E4M3", "shape": [{}, 160], "data_offsets": [{}, {}]}})",
                    shard, kRows, 2 + (shard * kBytes), 2 + ((shard + 1) * kBytes));
  }
  const fs::path path = folder_.write("model.safetensors", safetensors_bytes(header + "}", "\x80\x40"));  // 4
  fs::resize_file(path, fs::file_size(path) + (128 * kBytes) - 1);
  std::ofstream(path, std::ios::binary | std::ios::app) << '\x3c';  // 1.5
  const Safetensors file(folder_.path());
  std::vector<const StoredTensor*> parts;
  const RowTable table(path, file.tensors(), "t.", file.files(), parts);
  ASSERT_EQ(table.rows(), 320'001'536);
  Values row(kTestTableColumns);
  table.read(std::array{table.rows() - 1}, row);
  EXPECT_EQ(row.back(), 6);
  EXPECT_EQ(std::ranges::count(row, 0), kTestTableColumns - 1);
}

TEST_F(Qwen4Files, ATableIsNeverPassedOver) {
  rename(gguf_.tensors, "per_layer_token_embd.weight", "ple_ngram_embd.weight");
  EXPECT_THAT(refusal(gguf_), HasSubstr("per_layer_token_embd.weight, the n-gram table, is missing"));
  std::erase_if(gguf_.values, [](const auto& key) { return key.first.find("ple.") != std::string::npos; });
  gguf_.values.erase("qwen4exp.embedding_length_per_layer_input");
  std::erase_if(gguf_.tensors, [](const auto& tensor) { return tensor.first.starts_with("blk.1.ple_"); });
  EXPECT_THAT(refusal(gguf_), HasSubstr("ple_ngram_embd.weight has no place"));

  FolderModel changed = files_;
  changed.tensors.erase(kTable + "shard_13.weight");
  EXPECT_THAT(refusal(changed), HasSubstr("has 416 rows of 160, but the configuration calls for 420 of 160"));
  changed.tensors.erase(kTable + "shard_2.weight");
  EXPECT_THAT(refusal(changed), HasSubstr("shard_2.weight is missing"));
  changed = files_;
  changed.settings["ple_layer_ids"] = "[]";
  EXPECT_THAT(refusal(changed), HasSubstr("layers.1.ple.conv1d.weight has no place"));
}

TEST_F(Qwen4Files, HashConstantsThatWentThroughFloatsAreRefused) {
  files_.tensors[kHash + "layer_multipliers"] = encoded_tensor(WeightType::F32, {3}, std::array{2.4e13F, 2e13F, 8e12F});
  EXPECT_THAT(refusal(files_), HasSubstr("layer_multipliers is F32"));
  auto& multipliers = std::get<std::vector<std::int64_t>>(gguf_.values["qwen4exp.ple.layer_multipliers"]);
  multipliers[1] = static_cast<std::int64_t>(static_cast<float>(multipliers[1]));
  EXPECT_THAT(refusal(gguf_), HasSubstr("corrupt n-gram hash"));
}

TEST_F(Qwen4Files, OptionsThatWeLackAreRefusedByName) {
  const FolderModel next = as_folder(test_model("next"));
  for (const auto& [is_next, key, value, words] : std::vector<std::tuple<bool, const char*, const char*, const char*>>{
           {false, "ple_layer_ids", "[1, 2]", "ple_layer_ids names several"},
           {false, "ple_layer_ids", "[4]", "not a DeltaNet layer"},
           {false, "ngram_size", "1", "ple_embed_dim cannot be divided"},
           {false, "eos_token_id", "null", "eos_token_id is missing"},
           {false, "indexer_kv_heads", "2", "indexer_kv_heads is 2"},
           {false, "indexer_compress_ratio", "3", "blocks of 3 tokens"},
           {false, "indexer_budget", "30", "not whole blocks"},
           {false, "hc_count", "1", "2 streams or more"},
           {false, "hc_sinkhorn_iters", "20", "hc_sinkhorn_iters is not a key"},
           {false, "output_gate_type", R"("tanh")", "output_gate_type"},
           {true, "mlp_only_layers", "[0]", "mlp_only_layers"},
           {true, "decoder_sparse_step", "2", "decoder_sparse_step"},
           {true, "norm_topk_prob", "false", "norm_topk_prob"}}) {
    FolderModel changed = is_next ? next : files_;
    changed.settings[key] = value;
    EXPECT_THAT(refusal(changed), HasSubstr(words));
  }
}

TEST_F(Qwen4Files, MtpComesFromEachFormOfCompanion) {
  const std::vector<Values> expected = weights_of(open(gguf_));
  GgufModel companion = gguf_;
  std::erase_if(companion.tensors, [](const auto& tensor) { return !tensor.first.starts_with("blk.4."); });
  std::erase_if(gguf_.tensors, [](const auto& tensor) { return tensor.first.starts_with("blk.4."); });
  gguf_.values.erase("qwen4exp.nextn_predict_layers");
  gguf_.values["qwen4exp.block_count"] = 4;
  const fs::path model = folder_.write("UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", gguf_bytes(gguf_.values, gguf_.tensors));
  const auto with_companion = [&] {
    folder_.write("MTP/mtp-m-shared-Q8_0.gguf", gguf_bytes(companion.values, companion.tensors));
    return Checkpoint(model);
  };
  EXPECT_TRUE(weights_of(with_companion()) == expected);
  for (const char* copy : {"token_embd.weight", "output.weight"}) companion.tensors[copy] = gguf_.tensors[copy];
  EXPECT_TRUE(weights_of(with_companion()) == expected);
  for (const std::string part : {"norm.weight", "down.weight", "up.weight"}) {
    rename(companion.tensors, "blk.4.nextn.hc_head_" + part, "output_hc_" + part);
  }
  companion.values["qwen4exp.attention.compress_ratios"] = std::vector{0, 0, 0, 4, 0};
  EXPECT_TRUE(weights_of(with_companion()) == expected);
  std::erase_if(companion.tensors, [](const auto& tensor) { return tensor.first.starts_with("blk.4.indexer."); });
  const ModelConfig dense = with_companion().config();
  EXPECT_TRUE(dense.has_mtp && !dense.mtp_has_indexer);
  EXPECT_THAT(file_error([&] { Checkpoint{folder_.path() / "MTP/mtp-m-shared-Q8_0.gguf"}; }), HasSubstr("MTP block"));
}

TEST(Qwen4Companion, TheSharedOneIsTriedFirst) {
  const std::vector<std::string> files = {"MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-shared-Q8_0.gguf",
                                          "Q8_0/m-Q8_0-00001-of-00002.gguf"};
  EXPECT_THAT(mtp_companions(files, files[2]), testing::ElementsAre(files[1], files[0]));
}

class CompressedScales : public testing::Test {
 protected:
  // Gives the matrix with compressed scales as "packed", and with those that vLLM made of them as "plain".
  StoredTensors both(const std::string& name) {
    const StoredTensor& expanded = file_.tensors().at(name + ".expanded");
    codes_ = {"U8", {expanded.shape[0], 8 * expanded.shape[1]}, std::string(8 * expanded.bytes.size(), '\x72')};
    StoredTensors tensors{{"plain.weight_scale", expanded}};
    for (const std::string part : {".weight_scale.nvfp4_csf_fixed", ".weight_scale.nvfp4_csf_exceptions"}) {
      tensors["packed" + part] = file_.tensors().at(name + part);
    }
    for (const std::string form : {"plain", "packed"}) {
      tensors[form + ".weight"] = view(codes_);
      tensors[form + ".weight_scale_2"] = view(factor_, WeightType::F32);
    }
    return tensors;
  }

  Safetensors file_{"tests/data/formats/compressed_scales"};
  FileTensor codes_;
  FileTensor factor_ = encoded_tensor(WeightType::F32, {}, std::array{0.5F});
};

TEST_F(CompressedScales, ExpandAsInVllm) {
  for (const char* name : {"tall", "wide"}) {
    const StoredTensors tensors = both(name);
    for (const int first : {0, 5, 15}) {
      EXPECT_TRUE(assembled(tensors, "packed.weight", first) == assembled(tensors, "plain.weight", first)) << name;
    }
  }
}

TEST_F(CompressedScales, FaultsAreNamed) {
  const std::string stem = "packed.weight_scale.";
  StoredTensors tensors = both("wide");
  const auto problem = [&] { return file_error([&] { assembled(tensors, "packed.weight"); }); };
  for (const std::array<std::uint32_t, 2> words : {std::array{7U, 7U}, {9U, 7U}, {7U, 640U}}) {
    tensors[stem + "nvfp4_csf_exceptions"].bytes = std::as_bytes(std::span(words));
    EXPECT_THAT(problem(), HasSubstr("exceptions out of order"));
  }
  tensors = both("wide");
  const std::string large_bases(tensors[stem + "nvfp4_csf_fixed"].bytes.size(), '\xff');
  tensors[stem + "nvfp4_csf_fixed"].bytes = std::as_bytes(std::span(large_bases));
  EXPECT_THAT(problem(), HasSubstr("not a valid number"));
  tensors[stem + "nvfp4_csf_fixed"].shape = {16, 21};
  EXPECT_THAT(problem(), HasSubstr("does not hold the compressed scales"));
  tensors.erase(stem + "nvfp4_csf_fixed");
  EXPECT_THAT(problem(), HasSubstr("nvfp4_csf_fixed is missing"));
  tensors[stem + "csf32_codes"] = view(codes_);
  EXPECT_THAT(problem(), HasSubstr("csf_32x2_v1 are not supported"));
}

// Before a download only the header is there, so compressed-tensors' stated shape reads as zeros.
TEST(PackedIntegers, AHeaderAloneCanBeChecked) {
  const FileTensor words{"I32", {2, 8}, std::string(64, 0)};
  const FileTensor scales{"F16", {2, 2}, std::string(8, 0)};
  const FileTensor hole{"I64", {2}, std::string(16, 0)};
  const StoredTensors tensors{{"m.weight_packed", view(words)},
                              {"m.weight_scale", view(scales, WeightType::F16)},
                              {"m.weight_shape", view(hole)}};
  EXPECT_THAT(find_scaled("", tensors, "m.weight", ZeroPoints::Unstated, 64).value().shape,
              testing::ElementsAre(2, 64));
}

}  // namespace
}  // namespace outrider
