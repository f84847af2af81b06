#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "formats/mapped_file.h"
#include "formats/stored_tensor.h"

namespace outrider {

// A GGUF header does not state its length, so this is how a reader of a file's start learns that it needs more.
class TruncatedHeader : public FileError {
 public:
  using FileError::FileError;
};

// A little-endian GGUF file of version 2 or 3, with all its shards. The views it gives last as long as it does.
// Limits: 65,536 keys and 1,048,576 tensors in a shard, tensors of rank 8, and no arrays of arrays.
class Gguf {
 public:
  // `path` may be any shard of a split model. Throws FileError.
  explicit Gguf(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }  // of the first shard
  [[nodiscard]] const StoredTensors& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<MappedFile>& files() const { return files_; }

  [[nodiscard]] std::vector<std::string_view> keys() const;
  [[nodiscard]] bool is_array(std::string_view key) const { return has(key) && values_.at(key).is_array; }

  // Each is empty if the key is absent, and throws FileError if it holds another kind of value.
  [[nodiscard]] bool has(std::string_view key) const { return values_.contains(key); }
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view key) const;
  [[nodiscard]] std::optional<double> number(std::string_view key) const;
  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;
  [[nodiscard]] std::optional<std::string_view> string(std::string_view key) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key) const;  // flags count as 0 and 1
  [[nodiscard]] std::vector<std::string_view> strings(std::string_view key) const;

 private:
  // Arrays stay encoded until they are asked for.
  struct Value {
    std::uint32_t type = 0;
    bool is_array = false;
    std::size_t count = 1;
    std::span<const std::byte> bytes;
  };
  using Values = std::map<std::string_view, Value>;

  // Maps one file, adds its tensors and gives its metadata.
  Values add_shard(const std::filesystem::path& path);
  [[nodiscard]] const Value* find(std::string_view key, bool is_array, bool (*accepts)(std::uint32_t),
                                  std::string_view kind) const;

  std::filesystem::path path_;
  std::vector<MappedFile> files_;
  Values values_;
  StoredTensors tensors_;
};

}  // namespace outrider
