#include "formats/json_object.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "formats/json_file.h"
#include "formats/mapped_file.h"

namespace outrider {

using nlohmann::json;

JsonObject::JsonObject(const std::filesystem::path& path)
    : path_(path), value_(std::make_shared<const json>(read_json(path))) {}

std::vector<const json*> JsonObject::items(std::string_view key) const {
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return {};
  if (!found->is_array()) return {&*found};
  std::vector<const json*> result;
  for (const json& item : *found) result.push_back(&item);
  return result;
}

void JsonObject::expect(bool holds, std::string_view key, std::string_view kind) const {
  if (!holds) throw FileError(path_, fmt::format("key {} is not {}", key, kind));
}

template <typename T>
std::optional<T> JsonObject::only(std::vector<T> values, std::string_view key) const {
  if (values.empty()) return std::nullopt;
  expect(values.size() == 1, key, "a single value");
  return std::move(values.front());
}

std::vector<std::string_view> JsonObject::keys() const {
  std::vector<std::string_view> result;
  for (const auto& entry : value_->get_ref<const json::object_t&>()) result.emplace_back(entry.first);
  return result;
}

bool JsonObject::has_object(std::string_view key) const { return has(key) && items(key).front()->is_object(); }

bool JsonObject::is_set(std::string_view key) const {
  return has(key) && !value_->find(key)->empty() && *value_->find(key) != false;
}

std::optional<std::int64_t> JsonObject::integer(std::string_view key) const { return only(integers(key), key); }
std::optional<std::string_view> JsonObject::string(std::string_view key) const { return only(strings(key), key); }
std::optional<JsonObject> JsonObject::object(std::string_view key) const { return only(objects(key), key); }

std::optional<double> JsonObject::number(std::string_view key) const {
  const json* value = only(items(key), key).value_or(nullptr);
  if (value == nullptr) return std::nullopt;
  expect(value->is_number(), key, "a number");
  return value->get<double>();
}

std::optional<bool> JsonObject::flag(std::string_view key) const {
  const json* value = only(items(key), key).value_or(nullptr);
  if (value == nullptr) return std::nullopt;
  expect(value->is_boolean(), key, "true or false");
  return value->get<bool>();
}

std::vector<std::int64_t> JsonObject::integers(std::string_view key) const {
  std::vector<std::int64_t> result;
  for (const json* item : items(key)) {
    expect(item->is_number_integer(), key, "an integer");
    result.push_back(item->get<std::int64_t>());
  }
  return result;
}

std::vector<std::string_view> JsonObject::strings(std::string_view key) const {
  std::vector<std::string_view> result;
  for (const json* item : items(key)) {
    expect(item->is_string(), key, "a string");
    result.emplace_back(item->get_ref<const std::string&>());
  }
  return result;
}

std::vector<JsonObject> JsonObject::objects(std::string_view key) const {
  std::vector<JsonObject> result;
  for (const json* item : items(key)) {
    expect(item->is_object(), key, "an object");
    result.push_back({path_, std::shared_ptr<const json>(value_, item)});
  }
  return result;
}

}  // namespace outrider
