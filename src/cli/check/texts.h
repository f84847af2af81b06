// What `outrider check` gives a model to read.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace outrider::cli {

extern const std::string_view kProse;
extern const std::string_view kCode;

// The prose, the code, and the prose again, which a model that attends properly can copy from the first time.
struct CheckText {
  explicit CheckText(const Tokenizer& tokenizer);

  [[nodiscard]] std::span<const TokenId> without_repeat() const { return std::span(tokens).first(repeat_start); }

  std::vector<TokenId> tokens;
  std::size_t code_start = 0;
  std::size_t repeat_start = 0;
};

}  // namespace outrider::cli
