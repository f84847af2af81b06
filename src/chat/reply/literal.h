// Reads what a model writes where it means JSON: also Python's literals, and a comma too many.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace outrider {

struct Literal {
  std::string json;        // every number keeps its digits
  std::size_t length = 0;  // of the text that was read
};

// Reads the value that the text begins with. Where the text cannot be meant as anything else, `surely_json` also lets
// keys go without quotes, and the last brackets be missing.
std::optional<Literal> read_literal(std::string_view text, bool surely_json);

}  // namespace outrider
