#include "formats/test_files.h"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <fstream>
#include <numeric>
#include <ranges>
#include <stdexcept>

#include "formats/codecs.h"
#include "formats/mapped_file.h"

namespace outrider {
namespace {

template <typename T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string counted(std::string_view text) { return raw<std::uint64_t>(text.size()) + std::string(text); }

struct ValueEncoder {
  std::string operator()(int value) const { return raw(value < 0 ? 5 : 4) + raw(value); }
  std::string operator()(float value) const { return raw(6) + raw(value); }
  std::string operator()(bool value) const { return raw(7) + raw(value); }
  std::string operator()(const std::string& value) const { return raw(8) + counted(value); }
  std::string operator()(const std::vector<int>& values) const {
    std::string bytes = raw(9) + raw(5) + raw<std::uint64_t>(values.size());
    for (const int value : values) bytes += raw(value);
    return bytes;
  }
  std::string operator()(const std::vector<std::int64_t>& values) const {
    std::string bytes = raw(9) + raw(10) + raw<std::uint64_t>(values.size());
    for (const std::int64_t value : values) bytes += raw(value);
    return bytes;
  }
  std::string operator()(const std::vector<std::string>& values) const {
    std::string bytes = raw(9) + raw(8) + raw<std::uint64_t>(values.size());
    for (const std::string& value : values) bytes += counted(value);
    return bytes;
  }
};

// Any other type is given as its number.
int gguf_type_id(const std::string& type) {
  static const std::map<std::string, int> kIds = {
      {"F32", 0},    {"F16", 1},      {"BF16", 30},   {"Q8_0", 8},     {"Q4_K", 12},   {"Q5_K", 13},
      {"Q6_K", 14},  {"Q4_0", 2},     {"Q4_1", 3},    {"Q5_0", 6},     {"Q5_1", 7},    {"Q2_K", 10},
      {"Q3_K", 11},  {"IQ2_XXS", 16}, {"IQ2_XS", 17}, {"IQ3_XXS", 18}, {"IQ4_NL", 20}, {"IQ3_S", 21},
      {"IQ2_S", 22}, {"IQ4_XS", 23},  {"MXFP4", 39},  {"NVFP4", 40},   {"IQ1_S", 19},  {"IQ1_M", 29},
      {"TQ1_0", 34}, {"TQ2_0", 35},   {"Q1_0", 41},   {"Q2_0", 42},    {"FP8", 43}};
  return kIds.contains(type) ? kIds.at(type) : std::stoi(type);
}

void pad(std::string& bytes) { bytes.resize((bytes.size() + 31) / 32 * 32); }

}  // namespace

FileTensor encoded_tensor(WeightType type, std::vector<std::int64_t> shape, std::span<const float> values) {
  FileTensor tensor{std::string(type_name(type)), std::move(shape), std::string(row_bytes(type, values.size()), 0)};
  encode_weights(type, values, std::as_writable_bytes(std::span(tensor.bytes)));
  return tensor;
}

std::vector<float> decoded(const StoredTensor& tensor) {
  std::vector<float> values(std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies{}));
  decode_weights(tensor.type.value(), tensor.bytes, values);
  return values;
}

std::string gguf_bytes(const GgufValues& values, const FileTensors& tensors) {
  std::string header = "GGUF" + raw(3) + raw<std::uint64_t>(tensors.size()) + raw<std::uint64_t>(values.size());
  for (const auto& [key, value] : values) header += counted(key) + std::visit(ValueEncoder{}, value);
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    pad(data);
    header += counted(name) + raw<std::uint32_t>(tensor.shape.size());
    for (const std::int64_t size : std::views::reverse(tensor.shape)) header += raw(size);
    header += raw(gguf_type_id(tensor.type)) + raw<std::uint64_t>(data.size());
    data += tensor.bytes;
  }
  if (!tensors.empty()) pad(header);
  return header + data;
}

std::string safetensors_bytes(std::string_view header, std::string_view data) { return counted(header).append(data); }

std::string safetensors_bytes(const FileTensors& tensors) {
  std::vector<std::string> entries;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    entries.push_back(fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, tensor.type,
                                  tensor.shape, data.size(), data.size() + tensor.bytes.size()));
    data += tensor.bytes;
  }
  return safetensors_bytes(fmt::format("{{{}}}", fmt::join(entries, ",")), data);
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes).flush()) throw std::runtime_error("cannot write " + path.string());
}

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::temp_directory_path() / "outrider-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::write(const std::string& name, std::string_view bytes) {
  write_file(path_ / name, bytes);
  return path_ / name;
}

std::string file_error(const std::function<void()>& open) {
  try {
    open();
  } catch (const FileError& error) {
    return error.what();
  }
  return "";
}

}  // namespace outrider
