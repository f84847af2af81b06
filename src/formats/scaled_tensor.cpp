#include "formats/scaled_tensor.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "formats/codecs.h"
#include "formats/generic_blocks.h"
#include "formats/load_threads.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
using Shape = std::vector<std::int64_t>;

constexpr int kFp8Block = block_size(WeightType::FP8).values;  // the side of a square that shares a factor
constexpr int kNvfp4Group = 16;
constexpr std::uint8_t kE4m3Nan = 0x7f;

std::int64_t value_count(std::span<const std::int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

class Finder {
 public:
  Finder(const fs::path& path, const StoredTensors& tensors, const std::string& name)
      : path_(path), tensors_(tensors), stem_(name.substr(0, name.rfind('.') + 1)), found_{.name = name} {}

  std::optional<ScaledTensor> find() {
    const auto own = tensors_.find(found_.name);
    const bool is_packed = own == tensors_.end();
    found_.codes = is_packed ? optional("weight_packed") : &own->second;
    if (found_.codes == nullptr || found_.codes->type || !found_.name.ends_with(".weight")) return std::nullopt;
    found_.shape = found_.codes->shape;
    const std::string& type = found_.codes->type_name;
    const bool is_matrix = found_.shape.size() == 2;
    if (type == type_name(WeightType::NVFP4) && found_.shape.size() >= 2) {
      gguf_nvfp4();
    } else if (type == "U8" && is_matrix) {
      nvfp4(is_packed);
    } else if (type == "F8_E4M3" && is_matrix) {
      fp8();
    } else if (is_packed) {
      refuse("weight_packed", "NVFP4 calls for U8");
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

  void gguf_nvfp4() {
    if (optional("scale") != nullptr) take_whole_factors("scale");
  }

  void nvfp4(bool is_packed) {
    found_.shape[1] *= 2;
    take_scales("weight_scale", kNvfp4Group, required("weight_scale").type_name == "F8_E4M3", "NVFP4 has an F8_E4M3");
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
    const std::int64_t down = (rows + kFp8Block - 1) / kFp8Block;
    const std::int64_t across = (found_.shape[1] + kFp8Block - 1) / kFp8Block;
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

  const fs::path& path_;
  const StoredTensors& tensors_;
  std::string stem_;
  ScaledTensor found_;
};

[[noreturn]] void refuse_values(const fs::path& path, const ScaledTensor& tensor) {
  throw FileError(path, fmt::format("corrupt weights: tensor {} or a scale of it is not a valid number", tensor.name));
}

std::vector<float> read_factors(const fs::path& path, const ScaledTensor& tensor) {
  if (tensor.factors == nullptr) return {1.0F};
  std::vector<float> factors(value_count(tensor.factors->shape));
  decode_weights(*tensor.factors->type, tensor.factors->bytes, factors);
  for (float& factor : factors) {
    if (!std::isfinite(factor)) refuse_values(path, tensor);
    if (tensor.factors_divide) factor = 1 / factor;
    if (!std::isfinite(factor)) refuse_values(path, tensor);
  }
  return factors;
}

// One row of a tensor. Each function that writes it tells whether its numbers are valid.
struct Row {
  int columns;
  const std::uint8_t* codes;
  const std::uint8_t* scales;
  const float* factors;
  bool factors_vary;
};

std::uint8_t largest(const std::uint8_t* bytes, int count, std::uint8_t mask) {
  std::uint8_t most = 0;
  for (int i = 0; i < count; ++i) most = std::max<std::uint8_t>(most, bytes[i] & mask);
  return most;
}

std::uint32_t word_at(const std::uint8_t* bytes) {
  std::uint32_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

void put_word(std::byte* to, std::uint32_t word) { std::memcpy(to, &word, sizeof word); }

// From columns 0 to 7 in the order of the nibbles, to 0, 4, 1, 5, 2, 6, 3, 7.
std::uint32_t interleave_nibbles(std::uint32_t word) {
  const std::uint32_t bytes = (word ^ word >> 8) & 0x0000ff00;
  word ^= bytes | bytes << 8;
  const std::uint32_t nibbles = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (nibbles | nibbles << 4);
}

// Calls fill(first column, columns, block) for each block, which is zeroed if it has padding.
template <WeightType Type>
void for_each_block(const Row& row, std::byte* out, const auto& fill) {
  constexpr BlockSize kBlock = block_size(Type);
  for (int first = 0; first < row.columns; first += kBlock.values, out += kBlock.bytes) {
    const int count = std::min(kBlock.values, row.columns - first);
    if (count < kBlock.values) std::memset(out, 0, kBlock.bytes);
    if constexpr (Type != WeightType::MXFP8) {
      std::memcpy(out, &row.factors[row.factors_vary ? first / kFp8Block : 0], sizeof(float));
    }
    fill(first, count, out);
  }
}

bool write_nvfp4(const Row& row, std::byte* out) {
  for_each_block<WeightType::NVFP4>(row, out, [&](int first, int count, std::byte* block) {
    std::memcpy(block + generic::Nvfp4::kScales, row.scales + first / kNvfp4Group, count / kNvfp4Group);
    const std::uint8_t* codes = row.codes + first / 2;
    for (int i = 0; i < count / 8; ++i) {
      put_word(block + generic::Nvfp4::kBody + 4L * i, interleave_nibbles(word_at(codes + 4L * i)));
    }
  });
  return largest(row.scales, row.columns / kNvfp4Group, 0xff) < kE4m3Nan;
}

bool write_gguf_nvfp4(const Row& row, std::byte* out) {
  constexpr int kGroups = kGgufNvfp4Block.values / kNvfp4Group;
  for_each_block<WeightType::NVFP4>(row, out, [&](int first, int count, std::byte* block) {
    const std::uint8_t* stored = row.codes + first / kGgufNvfp4Block.values * kGgufNvfp4Block.bytes;
    std::byte* codes = block + generic::Nvfp4::kBody;
    for (int group = 0; group < count / kNvfp4Group; group += kGroups, stored += kGgufNvfp4Block.bytes) {
      for (int i = 0; i < kGroups; ++i, codes += 8) {
        // GGUF ignores a scale's sign, and counts "not a number" as 0.
        block[generic::Nvfp4::kScales + group + i] =
            static_cast<std::byte>(stored[i] == kE4m3Nan ? 0 : stored[i] & 127);
        const auto low = generic::split(word_at(stored + kGroups + 8L * i));
        const auto high = generic::split(word_at(stored + kGroups + 8L * i + 4));
        put_word(codes, low.low | high.low << 4);
        put_word(codes + 4, low.high | high.high << 4);
      }
    }
  });
  return true;
}

template <class Format>
bool write_e4m3(const Row& row, std::byte* out) {
  for_each_block<Format::kType>(row, out, [&](int first, int count, std::byte* block) {
    if (row.scales != nullptr) *block = static_cast<std::byte>(row.scales[first / kGenericBlock]);
    std::memcpy(block + Format::kBody, row.codes + first, count);
  });
  return largest(row.codes, row.columns, 0x7f) < kE4m3Nan &&
         (row.scales == nullptr || largest(row.scales, row.columns / kGenericBlock, 0xff) < 0xff);
}

struct Batch {
  const ScaledTensor* tensor;
  const float* factors;
  int first;
  int count;
  std::byte* out;
};

bool write_batch(const Batch& batch) {
  const ScaledTensor& tensor = *batch.tensor;
  const auto columns = static_cast<int>(tensor.shape.back());
  const std::size_t rows = value_count(tensor.shape) / columns;
  const auto row_of = [&](const StoredTensor* part, int row) -> const std::uint8_t* {
    if (part == nullptr) return nullptr;
    return reinterpret_cast<const std::uint8_t*>(part->bytes.data()) + part->bytes.size() / rows * row;
  };
  auto* write = tensor.scales != nullptr ? write_nvfp4 : write_gguf_nvfp4;
  if (tensor.type == WeightType::FP8) write = write_e4m3<generic::Fp8>;
  if (tensor.type == WeightType::MXFP8) write = write_e4m3<generic::Mxfp8>;
  for (int i = 0; i < batch.count; ++i) {
    const int row = batch.first + i;
    const std::int64_t factor = tensor.factors != nullptr ? row / tensor.factor_rows * tensor.factors_across : 0;
    const Row from{columns, row_of(tensor.codes, row), row_of(tensor.scales, row), batch.factors + factor,
                   tensor.factors_across > 1};
    if (!write(from, batch.out + i * row_bytes(tensor.type, columns))) return false;
  }
  return true;
}

}  // namespace

std::optional<ScaledTensor> find_scaled(const fs::path& path, const StoredTensors& tensors, const std::string& name) {
  return Finder(path, tensors, name).find();
}

bool is_activation_scale(std::string_view name) {
  constexpr std::array kEndings = {
      ".input_scale", ".input_global_scale", ".activation_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

void assemble(const fs::path& path, std::span<const ScaledRows> parts, std::byte* out) {
  constexpr int kBatchRows = 256;
  std::vector<std::vector<float>> factors;
  std::vector<Batch> batches;
  for (const ScaledRows& part : parts) {
    const float* own = factors.emplace_back(read_factors(path, part.tensor)).data();
    for (int done = 0; done < part.count; done += kBatchRows) {
      const int count = std::min(kBatchRows, part.count - done);
      batches.push_back({&part.tensor, own, part.first + done, count, out});
      out += count * row_bytes(part.tensor.type, part.tensor.shape.back());
    }
  }
  std::atomic<const ScaledTensor*> invalid = nullptr;
  on_load_threads(batches.size(), [&](std::size_t i) {
    if (!write_batch(batches[i])) invalid = batches[i].tensor;
  });
  if (invalid != nullptr) refuse_values(path, *invalid);
}

}  // namespace outrider
