#include "formats/scaled_tensor.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>

#include "formats/codecs.h"
#include "formats/generic_blocks.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using Shape = std::vector<std::int64_t>;

constexpr int kFp8Block = block_size(WeightType::FP8).values;  // the side of a square that shares a factor
constexpr int kNvfp4Group = 16;
constexpr int kWordBits = 32;

std::int64_t value_count(std::span<const std::int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

std::int64_t divided_up(std::int64_t value, std::int64_t unit) { return (value + unit - 1) / unit; }

std::string stem_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

class Finder {
 public:
  Finder(const fs::path& path, const StoredTensors& tensors, const std::string& name, int columns)
      : path_(path), tensors_(tensors), stem_(stem_of(name)), expected_columns_(columns), found_{.name = name} {}

  std::optional<ScaledTensor> find(ZeroPoints zero_points) {
    if (!found_.name.ends_with(".weight")) return std::nullopt;
    const auto own = tensors_.find(found_.name);
    const bool is_packed = own == tensors_.end();
    if (is_packed && optional("qweight") != nullptr) {
      gptq_or_awq(zero_points);
      return found_;
    }
    found_.codes = is_packed ? optional("weight_packed") : &own->second;
    if (found_.codes == nullptr || found_.codes->type) return std::nullopt;
    found_.shape = found_.codes->shape;
    const std::string& type = found_.codes->type_name;
    const bool is_matrix = found_.shape.size() == 2;
    if (type == type_name(WeightType::NVFP4) && found_.shape.size() >= 2) {
      gguf(WeightType::NVFP4);
    } else if (type == type_name(WeightType::FP8) && found_.shape.size() >= 2) {
      gguf(WeightType::FP8);
    } else if (type == "U8" && is_matrix) {
      nvfp4(is_packed);
    } else if (type == "F8_E4M3" && is_matrix) {
      fp8();
    } else if (is_packed && type == "I32") {
      compressed_integers();
    } else if (is_packed) {
      refuse("weight_packed", "NVFP4 calls for a matrix of U8, and integers for one of I32");
    } else {
      return std::nullopt;
    }
    return found_;
  }

 private:
  [[nodiscard]] const StoredTensor* optional(const char* part) const {
    const auto found = tensors_.find(stem_ + part);
    return found != tensors_.end() ? &found->second : nullptr;
  }

  [[nodiscard]] const StoredTensor& required(const char* part) const {
    const StoredTensor* tensor = optional(part);
    if (tensor == nullptr) throw FileError(path_, fmt::format("tensor {}{} is missing", stem_, part));
    return *tensor;
  }

  [[noreturn]] void refuse(const char* part, const std::string& wanted) const {
    const StoredTensor& tensor = required(part);
    throw FileError(path_,
                    fmt::format("tensor {}{} is {} {}, but {}", stem_, part, tensor.type_name, tensor.shape, wanted));
  }

  // One for each matrix of the stack.
  void take_whole_factors(const char* part) {
    const std::int64_t count = value_count(std::span(found_.shape).first(found_.shape.size() - 2));
    found_.factors = &required(part);
    found_.factor_rows = found_.shape[found_.shape.size() - 2];
    if (!found_.factors->type || is_quantised(*found_.factors->type) || value_count(found_.factors->shape) != count) {
      refuse(part, fmt::format("{} float{} called for", count, count == 1 ? " is" : "s are"));
    }
  }

  void take_scales(const char* part, int group, bool type_fits, const char* format) {
    found_.scales = &required(part);
    if (!type_fits || found_.scales->shape != Shape{found_.shape[0], found_.shape[1] / group}) {
      refuse(part, fmt::format("{} scale for each {} of {} weights", format, group, found_.shape));
    }
  }

  // The converter leaves out a scale of 1.
  void gguf(WeightType type) {
    found_.type = type;
    if (optional("scale") != nullptr) take_whole_factors("scale");
  }

  // ModelOpt's `weight_scale_encoding` "csf".
  void take_compressed_scales() {
    constexpr const char* kFixed = "weight_scale.nvfp4_csf_fixed";
    constexpr const char* kExceptions = "weight_scale.nvfp4_csf_exceptions";
    if (optional(kFixed) == nullptr && optional("weight_scale.csf32_codes") != nullptr) {
      refuse("weight_scale.csf32_codes", "scales in the encoding csf_32x2_v1 are not supported (csf is)");
    }
    found_.scales = optional(kFixed);
    if (found_.scales == nullptr) found_.scales = &required(optional(kExceptions) != nullptr ? kFixed : "weight_scale");
    found_.scale_exceptions = &required(kExceptions);
    const std::int64_t rows = found_.shape[0];
    const std::int64_t groups = found_.shape[1] / kNvfp4Group;
    const Shape wanted{rows / kCompressedScaleRows, kCompressedScaleRows * (1 + (groups / 2))};
    if (rows % kCompressedScaleRows != 0 || found_.shape[1] % (2 * kNvfp4Group) != 0 ||
        rows * groups > 1 << kScalePositionBits || found_.scales->type_name != "U8" || found_.scales->shape != wanted) {
      refuse(kFixed, fmt::format("that does not hold the compressed scales of {} weights", found_.shape));
    }
    if (found_.scale_exceptions->type_name != "U32") refuse(kExceptions, "U32 is called for");
  }

  void nvfp4(bool is_packed) {
    found_.shape[1] *= 2;
    if (const StoredTensor* scales = optional("weight_scale")) {
      take_scales("weight_scale", kNvfp4Group, scales->type_name == "F8_E4M3", "NVFP4 has an F8_E4M3");
    } else {
      take_compressed_scales();
    }
    take_whole_factors(is_packed ? "weight_global_scale" : "weight_scale_2");
    found_.factors_divide = is_packed;
  }

  void fp8() {
    const char* part = optional("weight_scale_inv") != nullptr ? "weight_scale_inv" : "weight_scale";
    const StoredTensor& scales = required(part);
    if (!scales.type) {
      found_.type = WeightType::MXFP8;
      return take_scales(part, kGenericBlock, scales.type_name == "U8" || scales.type_name == "F8_E8M0",
                         "MXFP8 has a U8");
    }
    found_.type = WeightType::FP8;
    found_.factors = &scales;
    const std::int64_t rows = found_.shape[0];
    const std::int64_t down = divided_up(rows, kFp8Block);
    const std::int64_t across = divided_up(found_.shape[1], kFp8Block);
    if (value_count(scales.shape) == 1) {
      found_.factor_rows = rows;
    } else if (scales.shape == Shape{rows} || scales.shape == Shape{rows, 1}) {
      found_.factor_rows = 1;
    } else if (scales.shape == Shape{down, across} || scales.shape == Shape{down, 1, across, 1}) {
      found_.factor_rows = kFp8Block;
      found_.factors_across = static_cast<int>(across);
    } else {
      refuse(part,
             fmt::format("FP8 weights {} need one scale in all, for each row or for each 128 x 128", found_.shape));
    }
  }

  [[nodiscard]] const StoredTensor& words(const char* part) const {
    const StoredTensor& tensor = required(part);
    if (tensor.type_name != "I32" || tensor.shape.size() != 2 || tensor.bytes.empty()) {
      refuse(part, "packed integers call for a matrix of I32");
    }
    return tensor;
  }

  const Shape& take_group_scales(const char* part) {
    found_.scales = &required(part);
    const bool has_16_bits = found_.scales->type == WeightType::F16 || found_.scales->type == WeightType::BF16;
    if (!has_16_bits || found_.scales->shape.size() != 2 || found_.scales->bytes.empty()) {
      refuse(part, "integers call for a matrix of F16 or BF16 scales");
    }
    return found_.scales->shape;
  }

  void take_bits(const char* part, std::int64_t packed_words, std::int64_t values) {
    for (const int bits : {4, 8, 2, 3}) {
      found_.integers.bits = bits;
      if (divided_up(values * bits, kWordBits) == packed_words) return;
    }
    refuse(part, fmt::format("that is not {} integers of 2, 3, 4 or 8 bits, which are those supported", values));
  }

  // `group` is what the scales' shape suggests. Integers of fewer than 4 bits are widened, and those of 8 are Q8_0's.
  void take_groups(const char* scales, std::int64_t groups, std::int64_t group, const char* column_groups) {
    const std::int64_t columns = found_.shape[1];
    if (columns % kGenericBlock != 0 || group % kGenericBlock != 0 || divided_up(columns, group) != groups) {
      refuse(scales, fmt::format("a group must be a multiple of 32 of the {} columns", columns));
    }
    IntegerLayout& layout = found_.integers;
    layout.group = static_cast<int>(group);
    const bool has_large_groups = groups == 1 || group % block_size(WeightType::INT4_G128).values == 0;
    found_.type = has_large_groups ? WeightType::INT4_G128 : WeightType::INT4_G32;
    if (layout.bits == 8) found_.type = WeightType::Q8_0;
    layout.column_groups = optional(column_groups);
    if (layout.column_groups == nullptr) return;
    if (layout.column_groups->type_name != "I32" || layout.column_groups->shape != Shape{columns}) {
      refuse(column_groups, fmt::format("an I32 for each of {} columns is called for", columns));
    }
  }

  void gptq_or_awq(ZeroPoints zero_points) {
    IntegerLayout& layout = found_.integers;
    found_.codes = &words("qweight");
    layout.zero_points = &words("qzeros");
    const Shape& packed = found_.codes->shape;
    const Shape& scales = take_group_scales("scales");
    const std::int64_t rows = scales[1];
    if (layout.zero_points->shape[0] != scales[0]) refuse("qzeros", fmt::format("the scales are {}", scales));
    take_bits("qzeros", layout.zero_points->shape[1], rows);
    if (packed[1] == rows && packed[0] % layout.bits == 0) {
      if (zero_points == ZeroPoints::Unstated) refuse("qweight", "config.json states no version of GPTQ's format");
      layout.packing = Packing::Gptq;
      layout.zero_points_less_one = zero_points == ZeroPoints::LessOne;
      found_.shape = {rows, packed[0] / layout.bits * kWordBits};
    } else if (packed[1] * 8 == rows && layout.bits == 4) {
      layout.packing = Packing::Awq;
      found_.shape = {rows, packed[0]};
    } else {
      refuse("qweight", fmt::format("neither GPTQ nor AWQ stores that with scales of {}", scales));
    }
    const auto least_group = static_cast<std::uint64_t>(divided_up(found_.shape[1], scales[0]));
    take_groups("scales", scales[0], static_cast<std::int64_t>(std::bit_ceil(least_group)), "g_idx");
  }

  // Only this tensor tells how many columns the words hold.
  void take_stated_shape() {
    const StoredTensor& stated = *(found_.integers.stated_shape = &required("weight_shape"));
    const std::size_t size = stated.type_name == "I64" ? 8 : 4;
    Shape shape(2);
    if ((size == 8 || stated.type_name == "I32") && stated.bytes.size() == 2 * size) {
      for (std::size_t i = 0; i < 2; ++i) std::memcpy(&shape[i], &stated.bytes[i * size], size);
      if (shape == Shape{0, 0}) shape = {found_.shape[0], expected_columns_};  // it lies in a hole of the file
    }
    if (shape[0] != found_.shape[0] || shape[1] <= 0 || shape[1] > found_.shape[1] * kWordBits) {
      refuse("weight_shape", fmt::format("it must hold the rows and columns that {} words pack", found_.shape));
    }
    found_.shape = shape;
  }

  void compressed_integers() {
    IntegerLayout& layout = found_.integers;
    layout.packing = Packing::Compressed;
    const Shape& packed = words("weight_packed").shape;
    take_stated_shape();
    const std::int64_t rows = found_.shape[0];
    take_bits("weight_packed", packed[1], found_.shape[1]);
    const Shape& scales = take_group_scales("weight_scale");
    if (scales[0] != rows) refuse("weight_scale", fmt::format("each of {} rows needs scales of its own", rows));
    take_groups("weight_scale", scales[1], divided_up(found_.shape[1], scales[1]), "weight_g_idx");
    if (optional("weight_zero_point") == nullptr) return;
    layout.zero_points = &words("weight_zero_point");
    const Shape wanted{divided_up(rows * layout.bits, kWordBits), scales[1]};
    if (layout.zero_points->shape != wanted) refuse("weight_zero_point", fmt::format("{} is called for", wanted));
  }

  const fs::path& path_;
  const StoredTensors& tensors_;
  std::string stem_;
  int expected_columns_;
  ScaledTensor found_;
};

}  // namespace

bool has_weight(const StoredTensors& tensors, const std::string& name) {
  return tensors.contains(name) || tensors.contains(name + "_packed") ||
         (name.ends_with(".weight") && tensors.contains(stem_of(name) + "qweight"));
}

std::optional<ScaledTensor> find_scaled(const fs::path& path, const StoredTensors& tensors, const std::string& name,
                                        ZeroPoints zero_points, int columns) {
  return Finder(path, tensors, name, columns).find(zero_points);
}

bool is_activation_scale(std::string_view name) {
  constexpr std::array kEndings = {
      ".input_scale", ".input_global_scale", ".activation_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

}  // namespace outrider
