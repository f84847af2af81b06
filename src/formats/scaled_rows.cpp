// The assemble() of scaled_tensor.h. generic_blocks.h describes the blocks that it writes.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <ranges>
#include <utility>

#include "formats/codecs.h"
#include "formats/generic_blocks.h"
#include "formats/half.h"
#include "formats/load_threads.h"
#include "formats/mapped_file.h"
#include "formats/scaled_tensor.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;

constexpr int kFp8Block = block_size(WeightType::FP8).values;
constexpr int kNvfp4Group = kGenericBlock / generic::Nvfp4::kParts;
constexpr std::uint8_t kE4m3Nan = 0x7f;

enum class Fault : std::uint8_t { None, NotANumber, ScatteredGroups, ZeroPoint, SmallScale };

[[noreturn]] void refuse(const fs::path& path, const ScaledTensor& tensor, Fault fault) {
  if (fault == Fault::NotANumber) {
    throw FileError(path,
                    fmt::format("corrupt weights: tensor {} or a scale of it is not a valid number", tensor.name));
  }
  const char* what = "groups whose columns are scattered (g_idx, desc_act)";
  if (fault == Fault::ZeroPoint) what = "8-bit integers that are not symmetric";
  if (fault == Fault::SmallScale) what = "8-bit integers with scales that FP16 cannot hold";
  throw FileError(path, fmt::format("tensor {} has {}, which are not supported", tensor.name, what));
}

std::vector<float> read_factors(const fs::path& path, const ScaledTensor& tensor) {
  if (tensor.factors == nullptr) return {1.0F};
  std::vector<float> factors(tensor.factors->bytes.size() / block_size(*tensor.factors->type).bytes);
  decode_weights(*tensor.factors->type, tensor.factors->bytes, factors);
  for (float& factor : factors) {
    if (!std::isfinite(factor)) refuse(path, tensor, Fault::NotANumber);
    if (tensor.factors_divide) factor = 1 / factor;
    if (!std::isfinite(factor)) refuse(path, tensor, Fault::NotANumber);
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

// The integers of a tensor, in any Packing.
class Integers {
 public:
  explicit Integers(const ScaledTensor& tensor) : tensor_(tensor), layout_(tensor.integers) {}

  // Gives word(i), the row's i-th word of integers. In AWQ's layout that has column i of eight rows.
  [[nodiscard]] auto words_of(int row) const {
    const std::int64_t across = tensor_.codes->shape[1];
    const bool is_transposed = layout_.packing != Packing::Compressed;
    const std::int64_t first = is_transposed ? row / (layout_.packing == Packing::Awq ? 8 : 1) : row * across;
    const auto* start = reinterpret_cast<const std::uint8_t*>(tensor_.codes->bytes.data()) + 4 * first;
    return [start, stride = is_transposed ? 4 * across : 4](int i) { return word_at(start + i * stride); };
  }

  [[nodiscard]] float scale(int row, int group) const {
    const StoredTensor& scales = *tensor_.scales;
    const auto bits = layout_.packing == Packing::Compressed ? element<std::uint16_t>(scales, row, group)
                                                             : element<std::uint16_t>(scales, group, row);
    return scales.type == WeightType::F16 ? float_from_f16(bits) : float_from_bf16(bits);
  }

  [[nodiscard]] std::uint32_t zero_point(int row, int group) const {
    if (layout_.zero_points == nullptr) return 1U << (layout_.bits - 1);
    const StoredTensor& zeros = *layout_.zero_points;
    if (layout_.packing == Packing::Compressed) return field(row, [&](int i) { return element(zeros, i, group); });
    if (layout_.packing == Packing::Awq) return element(zeros, group, row / 8) >> awq_shift(row) & 15;
    // GPTQModel subtracts the ones from whole words, so a zero point of 0 has borrowed from the next. It does so field
    // by field only where fields straddle words.
    const std::uint32_t one = layout_.zero_points_less_one ? 1 : 0;
    const std::uint32_t ones = layout_.bits == 3 ? 0 : one * (~0U / mask());
    const std::uint32_t stored = field(row, [&](int i) { return element(zeros, group, i) + ones; });
    return layout_.bits == 3 ? (stored + one) & mask() : stored;
  }

  // Writes a word for each octet of columns from `first` to `end`, as generic::Int4 reads them.
  void put_nibbles(int row, int first, int end, std::byte* out) const {
    const auto word = words_of(row);
    const auto put_all = [&](const auto& octet_of) {
      for (int octet = first; octet < end; ++octet, out += 4) put_word(out, interleave_nibbles(octet_of(octet)));
    };
    const auto put_singly = [&](const auto& integer_of) {
      put_all([&](int octet) {
        std::uint32_t nibbles = 0;
        for (int i = 0; i < 8; ++i) nibbles |= integer_of(8 * octet + i) << (4 * i);
        return nibbles;
      });
    };
    if (layout_.packing == Packing::Awq) {
      put_singly([&, shift = awq_shift(row)](int column) { return word(column) >> shift & 15; });
    } else if (layout_.bits == 4) {
      put_all(word);
    } else {
      put_singly([&](int column) { return field(column, word); });
    }
  }

  [[nodiscard]] bool has_scattered_groups() const {
    for (int column = 0; layout_.column_groups != nullptr && column < tensor_.shape[1]; ++column) {
      if (element<std::int32_t>(*layout_.column_groups, 0, column) != column / layout_.group) return true;
    }
    return false;
  }

 private:
  template <class Element = std::uint32_t>
  static Element element(const StoredTensor& tensor, int i, int j) {
    Element value = 0;
    std::memcpy(&value, &tensor.bytes[(i * tensor.shape.back() + j) * sizeof value], sizeof value);
    return value;
  }

  static int awq_shift(int row) { return row % 2 * 16 + row % 8 / 2 * 4; }
  [[nodiscard]] std::uint32_t mask() const { return (1U << layout_.bits) - 1; }

  // Integer `index` of a packed dimension, whose word i is word(i).
  [[nodiscard]] std::uint32_t field(int index, const auto& word) const {
    const int bit = index * layout_.bits;
    std::uint64_t both = word(bit / 32);
    if (bit % 32 + layout_.bits > 32) both |= std::uint64_t{word(bit / 32 + 1)} << 32;
    return both >> (bit % 32) & mask();
  }

  const ScaledTensor& tensor_;
  IntegerLayout layout_;
};

// Both write the stored block that has `count` blocks of 32 columns, from block `first` on.
Fault write_q8(const Integers& from, int row, int first, int /*count*/, float scale, std::uint32_t zero_point,
               std::byte* out) {
  const std::uint16_t half = f16_from_float(scale);
  std::memcpy(out, &half, sizeof half);
  const auto word = from.words_of(row);
  for (int i = 0; i < 8; ++i) put_word(out + sizeof half + 4L * i, word(8 * first + i) ^ 128 * kEachByte);
  if (zero_point != 128) return Fault::ZeroPoint;
  return float_from_f16(half) == scale ? Fault::None : Fault::SmallScale;
}

template <WeightType Type>
Fault write_int4(const Integers& from, int row, int first, int count, float scale, std::uint32_t zero_point,
                 std::byte* out) {
  using Format = FormatOf<Type>;
  const std::uint32_t head = std::bit_cast<std::uint32_t>(scale) >> 8 | zero_point;
  std::memcpy(out, &head, Format::kBody);
  out += Format::kBody;
  from.put_nibbles(row, kOctets * first, kOctets * (first + count), out);
  std::fill(out + 16 * count, out + 16 * kBlocksOf<Format>, static_cast<std::byte>(zero_point * 0x11));  // zeros
  return Fault::None;
}

Fault write_integers(const Batch& batch) {
  constexpr int kBandRows = 16;  // GPTQ and AWQ store a matrix transposed, and these rows share their cache lines
  const ScaledTensor& tensor = *batch.tensor;
  const Integers from(tensor);
  if (from.has_scattered_groups()) return Fault::ScatteredGroups;
  auto* write =
      tensor.type == WeightType::INT4_G32 ? write_int4<WeightType::INT4_G32> : write_int4<WeightType::INT4_G128>;
  if (tensor.type == WeightType::Q8_0) write = write_q8;
  const auto columns = static_cast<int>(tensor.shape[1]);
  const BlockSize stored = block_size(tensor.type);
  const std::size_t stride = row_bytes(tensor.type, columns);
  for (int band = 0; band < batch.count; band += kBandRows) {
    std::byte* out = batch.out;
    for (int column = 0; column < columns; column += stored.values, out += stored.bytes) {
      const int group = column / tensor.integers.group;
      const int blocks = std::min(stored.values, columns - column) / kGenericBlock;
      for (int i = band; i < std::min(band + kBandRows, batch.count); ++i) {
        const int row = batch.first + i;
        const float scale = from.scale(row, group);
        if (!std::isfinite(scale)) return Fault::NotANumber;
        const Fault fault =
            write(from, row, column / kGenericBlock, blocks, scale, from.zero_point(row, group), out + i * stride);
        if (fault != Fault::None) return fault;
      }
    }
  }
  return Fault::None;
}

// The exceptions of a tensor with compressed scales.
auto exception_words(const ScaledTensor& tensor) {
  const std::span<const std::byte> bytes = tensor.scale_exceptions->bytes;
  return std::views::iota(std::size_t{0}, bytes.size() / 4) | std::views::transform([bytes](std::size_t i) {
           return word_at(reinterpret_cast<const std::uint8_t*>(&bytes[4 * i]));
         });
}

std::int64_t position_of(std::uint32_t exception) { return exception & ((1U << kScalePositionBits) - 1); }

bool exceptions_ascend(const ScaledTensor& tensor) {
  std::int64_t last = -1;
  for (const std::uint32_t word : exception_words(tensor)) {
    if (position_of(word) <= std::exchange(last, position_of(word))) return false;
  }
  return last < tensor.shape[0] * (tensor.shape[1] / kNvfp4Group);
}

// Gives the batch's scales row by row, or none if a base is so large that a sum could overflow.
std::vector<std::uint8_t> expanded_scales(const Batch& batch) {
  const ScaledTensor& tensor = *batch.tensor;
  const std::int64_t groups = tensor.shape[1] / kNvfp4Group;
  std::vector<std::uint8_t> scales(batch.count * groups);
  for (int i = 0; i < batch.count; ++i) {
    const int row = batch.first + i;
    const auto* slab = reinterpret_cast<const std::uint8_t*>(tensor.scales->bytes.data()) +
                       (row / kCompressedScaleRows * tensor.scales->shape[1]);
    const std::uint8_t base = slab[row % kCompressedScaleRows];
    if (base > 255 - 15) return {};
    const std::uint8_t* nibbles = slab + kCompressedScaleRows + (row % kCompressedScaleRows * groups / 2);
    std::uint8_t* out = &scales[i * groups];
    for (std::int64_t pair = 0; pair < groups / 2; ++pair) {
      out[2 * pair] = base + (nibbles[pair] & 15);
      out[(2 * pair) + 1] = base + (nibbles[pair] >> 4);
    }
  }
  const auto words = exception_words(tensor);
  const std::int64_t first = batch.first * groups;
  for (auto at = std::ranges::lower_bound(words, first, {}, position_of);
       at != words.end() && position_of(*at) - first < std::ssize(scales); ++at) {
    scales[position_of(*at) - first] = *at >> kScalePositionBits;
  }
  return scales;
}

Fault write_floats(const Batch& batch) {
  const ScaledTensor& tensor = *batch.tensor;
  const auto columns = static_cast<int>(tensor.shape.back());
  const std::size_t rows = std::reduce(tensor.shape.begin(), tensor.shape.end() - 1, std::size_t{1}, std::multiplies{});
  const auto row_of = [&](const StoredTensor* part, int row) -> const std::uint8_t* {
    if (part == nullptr) return nullptr;
    return reinterpret_cast<const std::uint8_t*>(part->bytes.data()) + part->bytes.size() / rows * row;
  };
  auto* write = tensor.scales != nullptr ? write_nvfp4 : write_gguf_nvfp4;
  if (tensor.type == WeightType::FP8) write = write_e4m3<generic::Fp8>;
  if (tensor.type == WeightType::MXFP8) write = write_e4m3<generic::Mxfp8>;
  const bool is_compressed = tensor.scale_exceptions != nullptr;
  const std::vector<std::uint8_t> expanded = is_compressed ? expanded_scales(batch) : std::vector<std::uint8_t>();
  if (is_compressed && expanded.empty()) return Fault::NotANumber;
  for (int i = 0; i < batch.count; ++i) {
    const int row = batch.first + i;
    const std::uint8_t* scales =
        is_compressed ? &expanded[expanded.size() / batch.count * i] : row_of(tensor.scales, row);
    const std::int64_t factor = tensor.factors != nullptr ? row / tensor.factor_rows * tensor.factors_across : 0;
    const Row from{columns, row_of(tensor.codes, row), scales, batch.factors + factor, tensor.factors_across > 1};
    if (!write(from, batch.out + i * row_bytes(tensor.type, columns))) return Fault::NotANumber;
  }
  return Fault::None;
}

}  // namespace

void assemble(const fs::path& path, std::span<const ScaledRows> parts, std::byte* out) {
  constexpr int kBatchRows = 256;
  std::vector<std::vector<float>> factors;
  std::vector<Batch> batches;
  for (const ScaledRows& part : parts) {
    const float* own = factors.emplace_back(read_factors(path, part.tensor)).data();
    if (part.tensor.scale_exceptions != nullptr && !exceptions_ascend(part.tensor)) {
      throw FileError(path,
                      fmt::format("corrupt weights: the compressed scales of tensor {} have exceptions out of order",
                                  part.tensor.name));
    }
    for (int done = 0; done < part.count; done += kBatchRows) {
      const int count = std::min(kBatchRows, part.count - done);
      batches.push_back({&part.tensor, own, part.first + done, count, out});
      out += count * row_bytes(part.tensor.type, part.tensor.shape.back());
    }
  }
  std::vector<Fault> faults(batches.size());
  on_load_threads(batches.size(), [&](std::size_t i) {
    const Batch& batch = batches[i];
    faults[i] = batch.tensor->integers.packing == Packing::None ? write_floats(batch) : write_integers(batch);
  });
  for (std::size_t i = 0; i < batches.size(); ++i) {
    if (faults[i] != Fault::None) refuse(path, *batches[i].tensor, faults[i]);
  }
}

}  // namespace outrider
