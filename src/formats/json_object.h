#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace outrider {

// An object in a JSON settings file, read as Gguf's metadata is. The views it gives last as long as it does.
class JsonObject {
 public:
  // Throws FileError.
  explicit JsonObject(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::vector<std::string_view> keys() const;

  // Each is empty if the key is absent or null, and throws FileError if it holds another kind of value.
  // Where a list is asked for, a lone value counts as a list of one.
  [[nodiscard]] bool has(std::string_view key) const { return !items(key).empty(); }
  [[nodiscard]] bool has_object(std::string_view key) const;
  [[nodiscard]] bool is_set(std::string_view key) const;  // it is there, and neither false nor empty
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view key) const;
  [[nodiscard]] std::optional<double> number(std::string_view key) const;
  [[nodiscard]] std::optional<bool> flag(std::string_view key) const;
  [[nodiscard]] std::optional<std::string_view> string(std::string_view key) const;
  [[nodiscard]] std::optional<JsonObject> object(std::string_view key) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view key) const;
  [[nodiscard]] std::vector<std::string_view> strings(std::string_view key) const;
  [[nodiscard]] std::vector<JsonObject> objects(std::string_view key) const;

 private:
  JsonObject(std::filesystem::path path, std::shared_ptr<const nlohmann::json> value)
      : path_(std::move(path)), value_(std::move(value)) {}

  [[nodiscard]] std::vector<const nlohmann::json*> items(std::string_view key) const;
  void expect(bool holds, std::string_view key, std::string_view kind) const;
  template <typename T>
  std::optional<T> only(std::vector<T> values, std::string_view key) const;

  std::filesystem::path path_;
  std::shared_ptr<const nlohmann::json> value_;
};

}  // namespace outrider
