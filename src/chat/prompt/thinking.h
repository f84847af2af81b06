#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>

#include "chat/conversation.h"
#include "chat/jinja/value.h"

namespace outrider {

constexpr std::array<std::string_view, 6> kEfforts{"minimal", "low", "medium", "high", "xhigh", "max"};

// Folds the template's own switches into one setting, in which the effort is one of `accepted` or empty.
Thinking resolve_thinking(Thinking thinking, const jinja::Value& template_kwargs,
                          std::span<const std::string_view> accepted);

// Leaves a quarter of the output, up to 1024 tokens, for the answer.
std::optional<int> thinking_budget(std::optional<int> budget, std::optional<int> max_tokens);

}  // namespace outrider
