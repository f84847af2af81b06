#include "formats/json_file.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include <vector>

#include "formats/mapped_file.h"

namespace outrider {
namespace {

constexpr std::size_t kMaxBytes = 100'000'000;
constexpr int kMaxDepth = 64;

// The library's parser callback could count too, but it makes large objects quadratic.
bool is_too_deep(const nlohmann::json& root) {
  std::vector<std::pair<const nlohmann::json*, int>> open = {{&root, 1}};
  while (!open.empty()) {
    const auto [value, depth] = open.back();
    open.pop_back();
    if (depth > kMaxDepth) return true;
    for (const nlohmann::json& child : *value) {
      if (child.is_structured()) open.emplace_back(&child, depth + 1);
    }
  }
  return false;
}

}  // namespace

nlohmann::json parse_json(std::string_view text, const std::filesystem::path& origin) {
  if (text.size() > kMaxBytes) throw FileError(origin, "more than 100 MB of JSON");
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    throw FileError(origin, "the text is UTF-16; save it as UTF-8");
  }
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    throw FileError(origin, fmt::format("malformed JSON: {}", message.substr(message.find(' ') + 1)));
  }
  if (!root.is_object()) throw FileError(origin, "the JSON is not an object");
  if (is_too_deep(root)) throw FileError(origin, fmt::format("JSON nested more than {} deep", kMaxDepth));
  return root;
}

nlohmann::json read_json(const std::filesystem::path& path) { return parse_json(MappedFile(path).text(), path); }

}  // namespace outrider
