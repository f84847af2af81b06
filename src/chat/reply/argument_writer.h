#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "chat/schema.h"

namespace outrider {

// Turns one argument's text into a JSON value of a type that its schema allows, or else into a string. Text is held
// back only while it may still turn out to be something other than a string.
class ArgumentWriter {
 public:
  // If there is a `judge`, it alone says whether the text is something other than a string.
  explicit ArgumentWriter(JsonTypes types, std::function<bool(std::string_view)> judge = {})
      : types_(types), judge_(std::move(judge)) {}

  // Both return the next piece of JSON.
  std::string push(std::string_view text);
  std::string finish();

 private:
  [[nodiscard]] bool may_convert() const;
  [[nodiscard]] std::optional<std::string> convert(std::string_view text) const;

  JsonTypes types_;
  std::function<bool(std::string_view)> judge_;
  std::string held_;
  bool is_string_ = false;
};

}  // namespace outrider
