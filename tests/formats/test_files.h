// Writes model files for tests.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/stored_tensor.h"

namespace outrider {

struct FileTensor {
  std::string type;
  std::vector<std::int64_t> shape;  // outermost first
  std::string bytes;
};
using FileTensors = std::map<std::string, FileTensor>;

FileTensor encoded_tensor(WeightType type, std::vector<std::int64_t> shape, std::span<const float> values);
std::vector<float> decoded(const StoredTensor& tensor);

using GgufValue =
    std::variant<int, float, bool, std::string, std::vector<int>, std::vector<std::int64_t>, std::vector<std::string>>;
using GgufValues = std::map<std::string, GgufValue>;

// The file ends with its last tensor, so that every truncation loses something.
std::string gguf_bytes(const GgufValues& values, const FileTensors& tensors);
std::string safetensors_bytes(const FileTensors& tensors);
std::string safetensors_bytes(std::string_view header, std::string_view data);

void write_file(const std::filesystem::path& path, std::string_view bytes);

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  // Gives the file's path.
  std::filesystem::path write(const std::string& name, std::string_view bytes);

 private:
  std::filesystem::path path_;
};

// The message of the FileError that `open` throws, or nothing. Any other exception goes on.
std::string file_error(const std::function<void()>& open);

}  // namespace outrider
