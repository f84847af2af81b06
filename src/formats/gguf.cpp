#include "formats/gguf.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>
#include <utility>

#include "formats/codecs.h"

namespace outrider {
namespace {

namespace fs = std::filesystem;
static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kMaxKeys = 1 << 16;
constexpr std::uint64_t kMaxTensors = 1 << 20;
constexpr std::int64_t kMaxShards = 99'999;

enum ValueType : std::uint8_t { U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64 };
// Zero where the size varies.
constexpr std::array<std::size_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

// By ggml's type id.
constexpr std::array<std::string_view, 44> kTensorTypes = {
    "F32",   "F16",    "Q4_0",  "Q4_1", "",     "",        "Q5_0",   "Q5_1",    "Q8_0",  "Q8_1",   "Q2_K",
    "Q3_K",  "Q4_K",   "Q5_K",  "Q6_K", "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S",
    "IQ2_S", "IQ4_XS", "I8",    "I16",  "I32",  "I64",     "F64",    "IQ1_M",   "BF16",  "",       "",
    "",      "TQ1_0",  "TQ2_0", "",     "",     "",        "MXFP4",  "NVFP4",   "Q1_0",  "Q2_0",   "FP8"};

bool is_string(std::uint32_t type) { return type == String; }
bool is_number(std::uint32_t type) { return type != String; }
bool is_integer(std::uint32_t type) { return type != String && type != F32 && type != F64; }

class Reader {
 public:
  Reader(const fs::path& path, std::span<const std::byte> bytes) : path_(path), bytes_(bytes) {}

  [[nodiscard]] std::size_t position() const { return position_; }

  std::span<const std::byte> take(std::uint64_t count, std::size_t size = 1) {
    if (count > (bytes_.size() - position_) / size) {
      throw TruncatedHeader(path_, "the file is truncated or corrupt: it ends inside its header; download it again");
    }
    return bytes_.subspan(std::exchange(position_, position_ + (count * size)), count * size);
  }

  template <typename T>
  T read() {
    T value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view string() {
    const auto text = take(read<std::uint64_t>());
    return {reinterpret_cast<const char*>(text.data()), text.size()};
  }

  std::int64_t integer(std::uint32_t type) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, take(kValueBytes[type]).data(), kValueBytes[type]);
    const std::size_t spare = type == I8 || type == I16 || type == I32 ? 64 - (8 * kValueBytes[type]) : 0;
    return static_cast<std::int64_t>(bits << spare) >> spare;
  }

  void skip_values(std::uint32_t type, std::uint64_t count) {
    if (type == String) {
      for (std::uint64_t i = 0; i < count; ++i) string();
    } else {
      take(count, kValueBytes[type]);
    }
  }

 private:
  const fs::path& path_;
  std::span<const std::byte> bytes_;
  std::size_t position_ = 0;
};

void check_signature(const fs::path& path, const MappedFile& file, Reader& reader) {
  if (!file.text().starts_with("GGUF")) {
    const bool is_page = file.text().starts_with("<!") || file.text().starts_with("<html");
    throw FileError(path,
                    is_page ? "this is a web page, not a GGUF file; download the file itself" : "not a GGUF file");
  }
  reader.take(4);
  const auto version = reader.read<std::uint32_t>();
  if (version == 2 || version == 3) return;
  if (version == 2U << 24 || version == 3U << 24) throw FileError(path, "big-endian GGUF files are not supported");
  throw FileError(path, fmt::format("GGUF version {} is not supported (2 and 3 are)", version));
}

struct TensorEntry {
  std::string_view name;
  StoredTensor tensor;
  std::uint64_t offset = 0;
};

TensorEntry read_tensor_entry(const fs::path& path, Reader& reader) {
  TensorEntry entry{.name = reader.string()};
  StoredTensor& tensor = entry.tensor;
  const auto rank = reader.read<std::uint32_t>();
  if (rank > kMaxTensorRank) {
    throw FileError(path, fmt::format("corrupt header: tensor {} has {} dimensions", entry.name, rank));
  }
  for (std::uint32_t i = 0; i < rank; ++i) tensor.shape.insert(tensor.shape.begin(), reader.read<std::int64_t>());
  const auto id = reader.read<std::uint32_t>();
  const bool is_named = id < kTensorTypes.size() && !kTensorTypes[id].empty();
  tensor.type_name = is_named ? std::string(kTensorTypes[id]) : fmt::format("number {}", id);
  for (const WeightType type : kWeightTypes) {
    if (!has_external_scales(type) && type_name(type) == tensor.type_name) tensor.type = type;
  }
  entry.offset = reader.read<std::uint64_t>();
  return entry;
}

// `data` is everything after the padded header.
void locate(const fs::path& path, TensorEntry& entry, std::span<const std::byte> data) {
  const StoredTensor& tensor = entry.tensor;
  const bool is_fp8 = tensor.type_name == type_name(WeightType::FP8);
  if (!tensor.type && !is_fp8 && tensor.type_name != type_name(WeightType::NVFP4)) return;
  const BlockSize unscaled = is_fp8 ? BlockSize{1, 1} : kGgufNvfp4Block;
  const auto size = tensor_bytes(tensor.type ? block_size(*tensor.type) : unscaled, tensor.shape);
  if (!size) throw FileError(path, fmt::format("corrupt header: tensor {} has an impossible shape", entry.name));
  if (entry.offset > data.size() || *size > data.size() - entry.offset) {
    throw FileError(path,
                    fmt::format("the file is truncated: tensor {} ends past its end; download it again", entry.name));
  }
  entry.tensor.bytes = data.subspan(entry.offset, *size);
}

// A list of 64-bit integers gets as many of its bytes as the file has.
void locate_integers(TensorEntry& entry, std::span<const std::byte> data) {
  if (entry.tensor.type_name != "I64" || entry.tensor.shape.size() != 1 || entry.offset > data.size()) return;
  const std::size_t count = std::min<std::uint64_t>(entry.tensor.shape[0], (data.size() - entry.offset) / 8);
  entry.tensor.bytes = data.subspan(entry.offset, 8 * count);
}

std::string shard_suffix(std::int64_t index, std::int64_t count) {
  return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count);
}

}  // namespace

Gguf::Gguf(const fs::path& path) : path_(path) {
  values_ = add_shard(path);
  const std::int64_t count = integer("split.count").value_or(1);
  if (count == 0 || count == 1) return;  // a merged file says 0
  const std::int64_t given = integer("split.no").value_or(0);
  if (count > kMaxShards || given < 0 || given >= count) {
    throw FileError(path, fmt::format("corrupt header: shard index {} of {}", given, count));
  }
  std::string stem = path.string();
  const std::string suffix = shard_suffix(given, count);
  if (!stem.ends_with(suffix)) {
    throw FileError(path, fmt::format("this is one of {} shards, so its name must end in {}", count, suffix));
  }
  stem.resize(stem.size() - suffix.size());
  for (std::int64_t index = 0; index < count; ++index) {
    if (index == given) continue;
    const fs::path shard = stem + shard_suffix(index, count);
    std::error_code unreadable;
    if (!fs::exists(shard, unreadable)) throw FileError(shard, "this shard of the model is missing");
    Values values = add_shard(shard);
    if (index == 0) {
      values_ = std::move(values);
      path_ = shard;
    }
  }
  const auto expected = integer("split.tensors.count");
  if (expected && std::cmp_not_equal(*expected, tensors_.size())) {
    throw FileError(path_, fmt::format("the shards hold {} tensors instead of {}; they are not of one model",
                                       tensors_.size(), *expected));
  }
}

Gguf::Values Gguf::add_shard(const fs::path& path) {
  const MappedFile& file = files_.emplace_back(path);
  Reader reader(path, file.bytes());
  check_signature(path, file, reader);
  const auto tensor_count = reader.read<std::uint64_t>();
  const auto key_count = reader.read<std::uint64_t>();
  if (tensor_count > kMaxTensors || key_count > kMaxKeys) {
    throw FileError(path, fmt::format("corrupt header: {} tensors and {} keys (the limits are {} and {})", tensor_count,
                                      key_count, kMaxTensors, kMaxKeys));
  }

  Values values;
  for (std::uint64_t i = 0; i < key_count; ++i) {
    const std::string_view key = reader.string();
    Value value{.type = reader.read<std::uint32_t>()};
    if (value.type == Array) {
      value.is_array = true;
      value.type = reader.read<std::uint32_t>();
      value.count = reader.read<std::uint64_t>();
    }
    if (value.type == Array) throw FileError(path, fmt::format("key {}: arrays of arrays are not supported", key));
    if (value.type >= kValueBytes.size()) {
      throw FileError(path, fmt::format("corrupt header: key {} has the unknown value type {}", key, value.type));
    }
    const std::size_t start = reader.position();
    reader.skip_values(value.type, value.count);
    value.bytes = file.bytes().subspan(start, reader.position() - start);
    if (!values.emplace(key, value).second) throw FileError(path, fmt::format("key {} appears twice", key));
  }

  std::size_t alignment = 32;
  if (const auto found = values.find("general.alignment"); found != values.end()) {
    const Value& value = found->second;
    alignment = value.type == U32 && !value.is_array ? Reader(path, value.bytes).read<std::uint32_t>() : 0;
    if (!std::has_single_bit(alignment)) throw FileError(path, "general.alignment is not a 32-bit power of two");
  }

  std::vector<TensorEntry> entries;
  while (entries.size() < tensor_count) entries.push_back(read_tensor_entry(path, reader));
  const std::size_t data_start = (reader.position() + alignment - 1) / alignment * alignment;
  for (TensorEntry& entry : entries) {
    const auto data = file.bytes().subspan(std::min(data_start, file.bytes().size()));
    locate(path, entry, data);
    locate_integers(entry, data);
    if (!tensors_.emplace(entry.name, std::move(entry.tensor)).second) {
      throw FileError(path, fmt::format("tensor {} appears twice", entry.name));
    }
  }
  return values;
}

const Gguf::Value* Gguf::find(std::string_view key, bool is_array, bool (*accepts)(std::uint32_t),
                              std::string_view kind) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return nullptr;
  const Value& value = found->second;
  if (value.is_array != is_array || (value.count > 0 && !accepts(value.type))) {
    throw FileError(path_, fmt::format("key {} is not {}", key, kind));
  }
  return &value;
}

std::vector<std::string_view> Gguf::keys() const {
  std::vector<std::string_view> result;
  result.reserve(values_.size());
  for (const auto& entry : values_) result.push_back(entry.first);
  return result;
}

std::optional<std::int64_t> Gguf::integer(std::string_view key) const {
  const Value* value = find(key, false, is_integer, "an integer");
  if (value == nullptr) return std::nullopt;
  return Reader(path_, value->bytes).integer(value->type);
}

std::optional<double> Gguf::number(std::string_view key) const {
  const Value* value = find(key, false, is_number, "a number");
  if (value == nullptr) return std::nullopt;
  Reader reader(path_, value->bytes);
  if (value->type == F32) return reader.read<float>();
  if (value->type == F64) return reader.read<double>();
  return static_cast<double>(reader.integer(value->type));
}

std::optional<bool> Gguf::flag(std::string_view key) const {
  const Value* value = find(key, false, is_integer, "true or false");
  if (value == nullptr) return std::nullopt;
  return Reader(path_, value->bytes).integer(value->type) != 0;
}

std::optional<std::string_view> Gguf::string(std::string_view key) const {
  const Value* value = find(key, false, is_string, "a string");
  if (value == nullptr) return std::nullopt;
  return Reader(path_, value->bytes).string();
}

std::vector<std::int64_t> Gguf::integers(std::string_view key) const {
  const Value* value = find(key, true, is_integer, "an array of integers");
  if (value == nullptr) return {};
  Reader reader(path_, value->bytes);
  std::vector<std::int64_t> result(value->count);
  for (std::int64_t& item : result) item = reader.integer(value->type);
  return result;
}

std::vector<std::string_view> Gguf::strings(std::string_view key) const {
  const Value* value = find(key, true, is_string, "an array of strings");
  if (value == nullptr) return {};
  Reader reader(path_, value->bytes);
  std::vector<std::string_view> result(value->count);
  for (std::string_view& item : result) item = reader.string();
  return result;
}

}  // namespace outrider
