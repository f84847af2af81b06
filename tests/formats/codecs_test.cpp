#include "formats/codecs.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "formats/gguf.h"
#include "formats/half.h"
#include "formats/json_object.h"
#include "formats/safetensors.h"
#include "formats/scaled_tensor.h"
#include "formats/test_files.h"

namespace outrider {
namespace {

class Codec : public testing::TestWithParam<WeightType> {
 protected:
  static std::vector<float> round_trip(const std::vector<float>& values) {
    const FileTensor encoded = encoded_tensor(GetParam(), {}, values);
    std::vector<float> result(values.size());
    decode_weights(GetParam(), std::as_bytes(std::span(encoded.bytes)), result);
    return result;
  }

  // A little above the rounding error that the type's quants allow on normal values.
  static double tolerance() {
    constexpr std::array kByType = {0.0, 2.5e-4, 2e-3, 6e-3, 0.085, 0.042, 0.021};
    return kByType.at(static_cast<std::size_t>(GetParam()));
  }
};

TEST_P(Codec, EncodesWithinItsPrecision) {
  std::mt19937 random(1);
  for (const float mean : {0.0F, 3.0F, -3.0F}) {
    for (const float scale : {0.01F, 1.0F, 1000.0F}) {
      std::normal_distribution<float> normal(mean * scale, scale);
      std::vector<float> values(8192);
      for (float& value : values) value = normal(random);
      const std::vector<float> back = round_trip(values);
      double error = 0;
      double size = 0;
      for (std::size_t i = 0; i < values.size(); ++i) {
        error += std::pow(back[i] - values[i], 2);
        size += std::pow(values[i], 2);
      }
      EXPECT_LE(std::sqrt(error / size), tolerance()) << "mean " << mean << ", scale " << scale;
    }
  }
}

TEST_P(Codec, KeepsConstantBlocks) {
  for (const float constant : {0.0F, 0.75F, -0.75F, 1e-40F}) {
    for (const float value : round_trip(std::vector(256, constant))) ASSERT_NEAR(value, constant, 0.01);
  }
}

TEST_P(Codec, RefusesSizesThatDoNotMatch) {
  std::vector<float> values(256);
  std::vector<std::byte> bytes(row_bytes(GetParam(), 256) - 1);
  EXPECT_THROW(decode_weights(GetParam(), bytes, values), std::invalid_argument);
  EXPECT_THROW(encode_weights(GetParam(), values, bytes), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(, Codec,
                         testing::ValuesIn(kWeightTypes.begin(), std::ranges::find_if(kWeightTypes, is_generic)),
                         [](const auto& test) { return std::string(type_name(test.param)); });

using Rows = std::vector<std::vector<float>>;

Rows assembled_rows(const StoredTensors& tensors, const std::string& name, int first, int count,
                    ZeroPoints zero_points = ZeroPoints::Unstated) {
  const ScaledRows part{find_scaled("model", tensors, name, zero_points).value(), first, count};
  const std::size_t columns = part.tensor.shape.back();
  const std::size_t stride = row_bytes(part.tensor.type, columns);
  std::vector<std::byte> bytes(stride * count);
  assemble("model", {&part, 1}, bytes.data());
  Rows rows(count, std::vector<float>(columns));
  for (int i = 0; i < count; ++i)
    decode_weights(part.tensor.type, std::span(bytes).subspan(i * stride, stride), rows[i]);
  return rows;
}

TEST(Decoding, GivesTheBitsOfTheGgufPackage) {
  const Gguf file("tests/data/formats/codecs.gguf");
  for (const WeightType type : kWeightTypes) {
    if (type > WeightType::NVFP4 && type != WeightType::FP8) continue;
    const std::string name(type == WeightType::FP8 ? "F8_E4M3" : type_name(type));
    std::vector<float> values;
    if (has_external_scales(type)) {
      for (const auto& row : assembled_rows(file.tensors(), name + ".weight", 0, 2))
        values.insert(values.end(), row.begin(), row.end());
    } else {
      ASSERT_EQ(file.tensors().at(name + ".weight").type, type);
      values = decoded(file.tensors().at(name + ".weight"));
    }
    EXPECT_TRUE(std::ranges::equal(std::as_bytes(std::span(values)), file.tensors().at(name + ".decoded").bytes))
        << name;
  }
}

TEST(Decoding, GivesTheValuesOfEachSafetensorsFormsOwnLibrary) {
  using enum WeightType;
  const Safetensors file("tests/data/formats/scaled");
  for (const auto& [name, type] : std::map<std::string, WeightType>{{"modelopt_nvfp4", NVFP4},
                                                                    {"modelopt_fp8_tensor", FP8},
                                                                    {"modelopt_fp8_block", FP8},
                                                                    {"modelopt_mxfp8", MXFP8},
                                                                    {"compressed_nvfp4", NVFP4},
                                                                    {"compressed_fp8_row", FP8},
                                                                    {"compressed_mxfp8", MXFP8},
                                                                    {"transformers_fp8_block", FP8}}) {
    const ScaledTensor tensor = find_scaled("model", file.tensors(), name + ".weight").value();
    EXPECT_EQ(tensor.type, type) << name;
    Rows rows = assembled_rows(file.tensors(), name + ".weight", 0, static_cast<int>(tensor.shape[0]));
    rows.erase(rows.begin() + 2, rows.end() - 2);
    const StoredTensor& stored = file.tensors().at(name + ".outer_rows");
    const std::vector<float> expected = decoded(stored);
    const float tolerance = stored.type == BF16 ? 0x1p-8F : 0;  // compressed-tensors gives its result as BF16
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const float value = rows.at(i / tensor.shape[1])[i % tensor.shape[1]];
      ASSERT_NEAR(value, expected[i], std::abs(value) * tolerance) << name << " at " << i;
    }
  }
}

TEST(Decoding, GivesEachExpertOfAGgufItsOwnScale) {
  const Gguf file("tests/data/formats/codecs.gguf");
  for (const char* name : {"NVFP4.weight", "F8_E4M3.weight"}) {
    StoredTensors tensors{{"experts.weight", file.tensors().at(name)}};
    tensors["experts.weight"].shape = {4, 2, 128};
    const Rows unscaled = assembled_rows(tensors, "experts.weight", 0, 8);
    const std::array scales{0.5F, 2.0F, 4.0F, 8.0F};
    tensors["experts.scale"] = {WeightType::F32, "F32", {4}, std::as_bytes(std::span(scales))};
    const Rows scaled = assembled_rows(tensors, "experts.weight", 3, 5);
    for (std::size_t i = 0; i < 5UL * 128; ++i) {
      ASSERT_EQ(scaled[i / 128][i % 128], unscaled[3 + i / 128][i % 128] * scales[(3 + i / 128) / 2]) << name;
    }
  }
}

TEST(Decoding, NamesThePartOfAScaledTensorAtFault) {
  using testing::HasSubstr;
  const Safetensors file("tests/data/formats/scaled");
  const auto error_after = [&](const std::string& name, const std::string& part,
                               const std::function<void(StoredTensor&)>& change) {
    StoredTensors tensors = file.tensors();
    change ? change(tensors.at(name + part)) : void(tensors.erase(name + part));
    return file_error([&] { assembled_rows(tensors, name + ".weight", 0, 4); });
  };
  const auto shaped = [](const std::vector<std::int64_t>& shape) {
    return [=](StoredTensor& tensor) { tensor.shape = shape; };
  };
  EXPECT_THAT(error_after("modelopt_nvfp4", ".weight_scale_2", {}), HasSubstr("weight_scale_2 is missing"));
  EXPECT_THAT(error_after("modelopt_fp8_tensor", ".weight_scale", {}), HasSubstr("weight_scale is missing"));
  EXPECT_THAT(error_after("compressed_nvfp4", ".weight_scale", shaped({4, 9})), HasSubstr("scale for each 16"));
  EXPECT_THAT(error_after("compressed_nvfp4", ".weight_global_scale", shaped({2})), HasSubstr("1 float is called for"));
  EXPECT_THAT(error_after("compressed_nvfp4", ".weight_packed", [](StoredTensor& tensor) { tensor.type_name = "I16"; }),
              HasSubstr("weight_packed is I16"));
  EXPECT_THAT(error_after("transformers_fp8_block", ".weight_scale_inv", shaped({4, 1})), HasSubstr("each 128 x 128"));

  const std::vector ones(4096, std::byte{0xff});  // not a number in any of the formats
  const auto spoil = [&](StoredTensor& tensor) { tensor.bytes = std::span(ones).first(tensor.bytes.size()); };
  for (const auto& [name, part] : {std::pair{"modelopt_nvfp4", ".weight_scale"},
                                   {"modelopt_nvfp4", ".weight_scale_2"},
                                   {"modelopt_fp8_tensor", ".weight"},
                                   {"modelopt_mxfp8", ".weight_scale"}}) {
    EXPECT_THAT(error_after(name, part, spoil), HasSubstr("is not a valid number")) << name << part;
  }
}

class IntegerForms : public testing::Test {
 protected:
  [[nodiscard]] ZeroPoints zero_points(const std::string& form) const {
    return read_quantisation(forms_.objects(form).front());
  }

  std::string error_after(const std::string& form, const std::string& part,
                          const std::function<void(StoredTensor&)>& change) const {
    StoredTensors tensors = file_.tensors();
    change ? change(tensors.at(form + part)) : void(tensors.erase(form + part));
    return file_error([&] { assembled_rows(tensors, form + ".weight", 0, 4, zero_points(form)); });
  }

  Safetensors file_{"tests/data/formats/integers"};
  JsonObject forms_{"tests/data/formats/integers/forms.json"};
};

TEST_F(IntegerForms, GiveTheValuesOfTheirOwnLibraries) {
  using enum WeightType;
  const std::map<std::string, WeightType> forms = {{"gptq_symmetric", INT4_G128},
                                                   {"gptq_asymmetric", INT4_G32},
                                                   {"gptq_v2", INT4_G32},
                                                   {"gptq_by_row", INT4_G128},
                                                   {"gptq_2_bits", INT4_G128},
                                                   {"gptq_3_bits", INT4_G32},
                                                   {"gptq_8_bits", Q8_0},
                                                   {"awq", INT4_G128},
                                                   {"autoround_gptq", INT4_G128},
                                                   {"autoround_8_bits", Q8_0},
                                                   {"autoround_own", INT4_G32},
                                                   {"autoround_awq", INT4_G32},
                                                   {"compressed_symmetric", INT4_G32},
                                                   {"compressed_asymmetric", INT4_G128},
                                                   {"compressed_by_row", INT4_G128},
                                                   {"compressed_8_bits", Q8_0}};
  ASSERT_EQ(forms.size(), forms_.keys().size());
  for (const auto& [form, type] : forms) {
    const std::string name = form + ".weight";
    EXPECT_TRUE(has_weight(file_.tensors(), name));
    EXPECT_EQ(find_scaled("model", file_.tensors(), name, zero_points(form)).value().type, type) << form;
    std::vector<float> values;
    for (const auto& [first, count] : {std::pair{0, 11}, {11, 21}}) {
      for (const auto& row : assembled_rows(file_.tensors(), name, first, count, zero_points(form))) {
        for (std::size_t i = 0; i < row.size(); i += 7) values.push_back(row[i]);
      }
    }
    EXPECT_TRUE(values == decoded(file_.tensors().at(form + ".seventh_columns"))) << form;
  }
}

TEST_F(IntegerForms, NameThePartAtFault) {
  using testing::HasSubstr;
  const auto shaped = [](const std::vector<std::int64_t>& shape) {
    return [=](StoredTensor& tensor) { tensor.shape = shape; };
  };
  std::vector<std::byte> bytes;
  const auto filled = [&](int byte) {
    return [&bytes, byte](StoredTensor& tensor) {
      tensor.bytes = bytes = std::vector(tensor.bytes.size(), static_cast<std::byte>(byte));
    };
  };
  EXPECT_THAT(error_after("awq", ".qzeros", {}), HasSubstr("qzeros is missing"));
  EXPECT_THAT(error_after("awq", ".qweight", shaped({32, 4, 8})), HasSubstr("a matrix of I32"));
  EXPECT_THAT(error_after("awq", ".qweight", shaped({128, 8})), HasSubstr("neither GPTQ nor AWQ"));
  EXPECT_THAT(error_after("awq", ".qweight", shaped({32, 32})), HasSubstr("no version of GPTQ"));
  EXPECT_THAT(error_after("awq", ".qzeros", shaped({2, 5})), HasSubstr("2, 3, 4 or 8 bits"));
  EXPECT_THAT(error_after("awq", ".scales", filled(0xff)), HasSubstr("not a valid number"));
  EXPECT_THAT(error_after("gptq_v2", ".g_idx", filled(0)), HasSubstr("scattered (g_idx"));
  EXPECT_THAT(error_after("gptq_v2", ".g_idx", shaped({64})), HasSubstr("each of 192 columns"));
  EXPECT_THAT(error_after("gptq_8_bits", ".qzeros", filled(0x70)), HasSubstr("not symmetric"));
  EXPECT_THAT(error_after("compressed_8_bits", ".weight_scale", filled(0x31)), HasSubstr("FP16 cannot hold"));
  EXPECT_THAT(error_after("compressed_symmetric", ".weight_shape", filled(0x7f)), HasSubstr("weight_shape is I64"));
  EXPECT_THAT(error_after("compressed_symmetric", ".weight_scale", shaped({32, 6})), HasSubstr("multiple of 32"));
  EXPECT_THAT(error_after("compressed_asymmetric", ".weight_zero_point", shaped({2, 4})),
              HasSubstr("[4, 2] is called"));
}

TEST(QuantisationConfig, RefusesByNameWhatWouldChangeTheWeights) {
  TemporaryFolder folder;
  const auto error_of = [&](const std::string& settings) {
    const JsonObject config(folder.write("config.json", R"({"quantization_config": {)" + settings + "}}"));
    return file_error([&] { read_quantisation(config); });
  };
  for (const auto& [settings, named] : std::map<std::string, std::string>{
           {R"("quant_method": "bitsandbytes")", "(bitsandbytes)"},
           {R"("quant_method": "gptq", "group_size": 128, "desc_act": true)", "desc_act"},
           {R"("quant_method": "gptq", "group_size": 16)", "groups of 16"},
           {R"("quant_method": "gptq", "bits": 6)", "6 bits"},
           {R"("quant_method": "gptq", "checkpoint_format": "marlin")", "(marlin)"},
           {R"("quant_method": "gptq", "rotation": "hadamard")", "rotated"},
           {R"("quant_method": "gptq", "adapter": {"name": "lora"})", "adapter"},
           {R"("quant_method": "awq", "version": "GEMV")", "(gemv)"},
           {R"("quant_method": "auto-round", "data_type": "mx_fp")", "(mx_fp)"},
           {R"("quant_method": "auto-round", "rotation_config": {"block_size": 32})", "rotated"},
           {R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"actorder": "group"}}})",
            "actorder"}}) {
    EXPECT_THAT(error_of(settings), testing::HasSubstr(named));
  }
  EXPECT_EQ(error_of(R"("quant_method": "gptq", "group_size": 128, "desc_act": true, "static_groups": true)"), "");
  EXPECT_EQ(error_of(R"("quant_method": "awq", "version": "GEMM")"), "");
  EXPECT_EQ(error_of(R"("quant_method": "compressed-tensors", "transform_config": {})"), "");
}

TEST(Half, RoundsAsTheGgufPackageDoes) {
  const Gguf file("tests/data/formats/codecs.gguf");
  const std::vector<float> values = decoded(file.tensors().at("floats"));
  for (const WeightType type : {WeightType::F16, WeightType::BF16}) {
    const FileTensor encoded = encoded_tensor(type, {}, values);
    EXPECT_TRUE(
        std::ranges::equal(std::as_bytes(std::span(encoded.bytes)), file.tensors().at(encoded.type + ".weight").bytes));
  }
}

TEST(Half, EveryPatternSurvivesWidening) {
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float f16 = float_from_f16(bits);
    const float bf16 = float_from_bf16(bits);
    ASSERT_TRUE(std::isnan(f16) ? std::isnan(float_from_f16(f16_from_float(f16))) : f16_from_float(f16) == bits);
    ASSERT_TRUE(std::isnan(bf16) ? std::isnan(float_from_bf16(bf16_from_float(bf16))) : bf16_from_float(bf16) == bits);
  }
}

}  // namespace
}  // namespace outrider
