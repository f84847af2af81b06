// What the readers of every architecture, target or draft, have in common.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/gguf.h"
#include "formats/json_object.h"
#include "model/checkpoint/config.h"

namespace outrider {

// These keep every product of sizes within an int.
inline constexpr int kMaxCount = 1024;  // of layers or heads
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxContext = 1 << 30;

// Checked look-ups in GGUF metadata or a JSON object.
template <typename Source>
class Settings {
 public:
  explicit Settings(const Source& source, std::string prefix = "") : source_(source), prefix_(std::move(prefix)) {}

  [[nodiscard]] const Source& source() const { return source_; }
  // Every look-up comes through here, so that refuse_unknown_keys() knows which keys were understood.
  [[nodiscard]] const std::string& key(std::string_view name) const {
    return *asked_.insert(prefix_ + std::string(name)).first;
  }
  // Marks keys that cannot change the result.
  void ignore(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) static_cast<void>(key(name));
  }
  // Throws FileError for a key with the prefix that was never asked for and that `matters`.
  template <typename Predicate>
  void refuse_unknown_keys(const Predicate& matters) const {
    for (const std::string_view found : source_.keys()) {
      if (!found.starts_with(prefix_) || asked_.contains(found) || !matters(found.substr(prefix_.size()))) continue;
      fail(found.substr(prefix_.size()), "is not a key that Outrider knows, and it may change the model's mathematics");
    }
  }

  [[nodiscard]] auto flag(std::string_view name) const { return source_.flag(key(name)); }
  [[nodiscard]] auto string(std::string_view name) const { return source_.string(key(name)); }
  [[nodiscard]] bool has(std::string_view name) const { return source_.has(key(name)); }
  [[nodiscard]] auto integer(std::string_view name) const { return source_.integer(key(name)); }
  [[nodiscard]] auto integers(std::string_view name) const { return source_.integers(key(name)); }
  [[nodiscard]] auto strings(std::string_view name) const { return source_.strings(key(name)); }

  [[nodiscard]] int size(std::string_view name, int limit, std::optional<int> fallback = {}) const {
    const auto value = uniform(name);
    if (!value && !fallback) fail(name, "is missing");
    if (!value) return *fallback;
    if (*value < 1 || *value > limit) fail(name, fmt::format("is {}, outside the supported 1 to {}", *value, limit));
    return static_cast<int>(*value);
  }

  [[nodiscard]] double positive(std::string_view name, double fallback) const {
    const double value = source_.number(key(name)).value_or(fallback);
    const bool fits = value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max();
    if (!fits) fail(name, fmt::format("is {}, but must be positive and fit a float", value));
    return value;
  }

  // Each lets the key be absent.
  void expect_number(std::string_view name, double supported) const {
    const double value = source_.number(key(name)).value_or(supported);
    if (value != supported) fail(name, fmt::format("is {}, but only {} is supported", value, supported));
  }
  void expect_flag(std::string_view name, bool supported) const {
    if (source_.flag(key(name)).value_or(supported) != supported) {
      fail(name, fmt::format("is {}, which is not supported", !supported));
    }
  }
  void expect_string(std::string_view name, std::initializer_list<std::string_view> supported,
                     std::string_view feature) const {
    const auto value = source_.string(key(name));
    if (value && std::ranges::count(supported, *value) == 0) {
      fail(name, fmt::format("is \"{}\": this {} is not supported", *value, feature));
    }
  }

  [[noreturn]] void fail(std::string_view name, std::string_view problem) const {
    throw FileError(source_.path(), fmt::format("{} {}", key(name), problem));
  }

 private:
  // GGUF may give a size for each layer, with 0 where a layer has no use for it.
  [[nodiscard]] std::optional<std::int64_t> uniform(std::string_view name) const {
    if constexpr (requires { source_.is_array(name); }) {
      if (source_.is_array(key(name))) {
        std::vector<std::int64_t> sizes = integers(name);
        std::erase(sizes, 0);
        if (sizes.empty()) return 0;
        if (std::ranges::count(sizes, sizes[0]) != std::ssize(sizes)) fail(name, "differs between layers");
        return sizes[0];
      }
    }
    return integer(name);
  }

  const Source& source_;
  std::string prefix_;
  mutable std::set<std::string, std::less<>> asked_;
};

inline void require(bool holds, const std::filesystem::path& path, std::string_view problem) {
  if (!holds) throw FileError(path, problem);
}

// Both read the keys that every transformer has. A `usual_head` of 0 divides the width among the heads.
void read_decoder(const Settings<Gguf>& settings, int context, DecoderConfig& config);
void read_decoder(const Settings<JsonObject>& settings, int context, int usual_head, DecoderConfig& config);
// Tells for each layer whether `layer_types` calls it `other` rather than "full_attention". Empty without that key.
std::vector<bool> read_layer_types(const Settings<JsonObject>& settings, std::size_t layers, std::string_view other,
                                   bool is_sparse = false);
// Trainers and libraries leave many keys in a config.json, so an unknown one is refused only if it is set and its name
// has a word of the model's mathematics.
void refuse_unknown_keys(const Settings<JsonObject>& settings);
// Throws FileError if the operators cannot take the shapes.
void check_decoder(const DecoderConfig& config, const std::filesystem::path& path);
Dimensions dimensions(const DecoderConfig& config);

}  // namespace outrider
