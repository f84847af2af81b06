#include "formats/row_table.h"

#include <fmt/core.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <iterator>

#include "formats/codecs.h"
#include "formats/generic_row.h"

namespace outrider {
namespace {

constexpr std::int64_t kMaxColumns = 1 << 18;
constexpr std::size_t kNvfp4Group = 16;
constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kRowsAhead = 16;  // whose cache misses overlap

const std::array<float, 256> kE4m3 = [] {
  std::array<float, 256> values{};
  for (unsigned code = 0; code < values.size(); ++code) values[code] = float_from_e4m3(code);
  return values;
}();
constexpr std::array<float, 16> kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

void advise(std::span<const std::byte> bytes, int advice) {
  static const std::size_t page = sysconf(_SC_PAGESIZE);
  const std::size_t before = reinterpret_cast<std::uintptr_t>(bytes.data()) % page;
  if (!bytes.empty()) madvise(const_cast<std::byte*>(bytes.data() - before), before + bytes.size(), advice);
}

void prefetch(std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kCacheLine) __builtin_prefetch(&bytes[at]);
  if (!bytes.empty()) __builtin_prefetch(&bytes.back());
}

}  // namespace

RowTable::RowTable(const std::filesystem::path& path, const StoredTensors& tensors, const std::string& stem,
                   std::span<const MappedFile> files, std::vector<const StoredTensor*>& parts) {
  if (tensors.contains(stem + "weight")) {
    add_shard(path, tensors, stem, stem, parts);
  } else {
    // Counting the shards first makes a gap among them an error.
    const std::string shard = stem + "shard_";
    std::size_t count = 0;
    for (auto at = tensors.lower_bound(shard); at != tensors.end() && at->first.starts_with(shard); ++at) {
      if (at->first.ends_with(".weight")) ++count;
    }
    if (count == 0) throw FileError(path, fmt::format("tensor {}weight, the n-gram table, is missing", stem));
    for (std::size_t i = 0; i < count; ++i) add_shard(path, tensors, stem, fmt::format("{}{}.", shard, i), parts);
  }
  const auto spans = mapped();
  // Rows are drawn by hashes, so reading ahead would only push other rows out of memory.
  for (const auto bytes : spans) advise(bytes, MADV_RANDOM);
  std::ranges::copy_if(files, std::back_inserter(files_), [&](const MappedFile& file) {
    return std::ranges::any_of(spans, [&](auto bytes) {
      return std::less_equal{}(file.bytes().data(), bytes.data()) &&
             std::less_equal{}(bytes.data(), &file.bytes().back());
    });
  });
}

void RowTable::add_shard(const std::filesystem::path& path, const StoredTensors& tensors, const std::string& table_stem,
                         const std::string& stem, std::vector<const StoredTensor*>& parts) {
  const auto take = [&](const std::string& name) -> const StoredTensor& {
    const auto found = tensors.find(name);
    if (found == tensors.end()) throw FileError(path, fmt::format("tensor {} is missing", name));
    return *parts.emplace_back(&found->second);
  };
  const auto require = [&](bool holds, const std::string& name, std::string_view wanted) {
    if (holds) return;
    const StoredTensor& tensor = tensors.at(name);
    throw FileError(path, fmt::format("tensor {} is {} {}, but {}", name, tensor.type_name, tensor.shape, wanted));
  };
  // A shard may have a factor of its own.
  const auto factor = [&](const char* part) {
    const std::string name = (tensors.contains(stem + part) ? stem : table_stem) + part;
    const StoredTensor& tensor = take(name);
    require(tensor.type && !is_quantised(*tensor.type) && tensor.bytes.size() == row_bytes(*tensor.type, 1), name,
            "one float is called for");
    float value = 0;
    decode_weights(*tensor.type, tensor.bytes, {&value, 1});
    require(std::isfinite(value), name, "its value is not finite");
    return value;
  };

  const std::string name = stem + "weight";
  const StoredTensor& codes = take(name);
  require(codes.shape.size() == 2 && codes.shape[0] > 0 && codes.shape[1] > 0 && codes.shape[1] <= kMaxColumns, name,
          "a matrix is called for");
  const std::int64_t rows = codes.shape[0];
  auto columns = static_cast<int>(codes.shape[1]);
  Shard shard{.first_row = rows_, .codes = codes.bytes};
  if (codes.type_name == "U8") {
    columns *= 2;
    const StoredTensor& scales = take(name + "_scale");
    require(scales.type_name == "F8_E4M3" && columns % kNvfp4Group == 0 &&
                scales.shape == std::vector{rows, columns / std::int64_t{kNvfp4Group}},
            name + "_scale", "NVFP4 has an F8_E4M3 scale for each 16 weights");
    shard.type = WeightType::NVFP4;
    shard.scales = scales.bytes;
    shard.factor = factor("weight_scale_2");
  } else if (codes.type_name == "F8_E4M3") {
    shard.type = WeightType::FP8;
    shard.factor = factor("weight_scale");
  } else {
    require(codes.type || codes.type_name == type_name(WeightType::FP8), name, "a table of that type is not supported");
    shard.type = codes.type.value_or(WeightType::FP8);
    if (tensors.contains(stem + "scale")) shard.factor = factor("scale");  // GGUF's
  }
  require(shards_.empty() || (columns == columns_ && shard.type == type()), name, "the first shard differs from it");
  shard.code_stride = shard.codes.size() / rows;
  shard.scale_stride = shard.scales.size() / rows;
  shards_.push_back(shard);
  rows_ += rows;
  columns_ = columns;
}

std::vector<std::span<const std::byte>> RowTable::mapped() const {
  std::vector<std::span<const std::byte>> spans;
  for (const Shard& shard : shards_) {
    spans.push_back(shard.codes);
    if (!shard.scales.empty()) spans.push_back(shard.scales);
  }
  return spans;
}

std::size_t RowTable::bytes() const {
  std::size_t total = 0;
  for (const Shard& shard : shards_) total += shard.codes.size() + shard.scales.size();
  return total;
}

RowTable::Row RowTable::locate(std::int64_t row) const {
  const Shard& shard = *std::prev(std::ranges::upper_bound(shards_, row, {}, &Shard::first_row));
  const auto index = static_cast<std::size_t>(row - shard.first_row);
  return {&shard, shard.codes.subspan(index * shard.code_stride, shard.code_stride),
          shard.scales.subspan(index * shard.scale_stride, shard.scale_stride)};
}

void RowTable::read(std::span<const std::int64_t> rows, std::span<float> out) const {
  for (std::size_t i = 0, ahead = 0; i < rows.size(); ++i) {
    for (; ahead < std::min(i + kRowsAhead, rows.size()); ++ahead) {
      const Row next = locate(rows[ahead]);
      prefetch(next.codes);
      prefetch(next.scales);
    }
    const auto [shard, codes, scales] = locate(rows[i]);
    const std::span<float> values = out.subspan(i * columns_, columns_);
    if (shard->type == WeightType::NVFP4) {
      for (std::size_t at = 0; at < codes.size(); ++at) {
        const float scale = kE4m3[std::to_integer<int>(scales[2 * at / kNvfp4Group])];
        values[2 * at] = kE2m1[std::to_integer<int>(codes[at]) & 15] * scale;
        values[(2 * at) + 1] = kE2m1[std::to_integer<int>(codes[at]) >> 4] * scale;
      }
    } else if (shard->type == WeightType::FP8) {
      std::ranges::transform(codes, values.begin(), [](std::byte code) { return kE4m3[std::to_integer<int>(code)]; });
    } else {
      decode_weights(shard->type, codes, values);
    }
    const float factor = shard->factor;
    for (float& value : values) value *= factor;
  }
}

void RowTable::request(std::span<const std::int64_t> rows) const {
  for (const std::int64_t index : rows) {
    const Row row = locate(index);
    advise(row.codes, MADV_WILLNEED);
    advise(row.scales, MADV_WILLNEED);
  }
}

}  // namespace outrider
