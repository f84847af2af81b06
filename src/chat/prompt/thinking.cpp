#include "chat/prompt/thinking.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "chat/jinja/print.h"

namespace outrider {
namespace {

using Type = jinja::Value::Type;

int level_of(std::string_view effort) {
  return static_cast<int>(std::ranges::find(kEfforts, effort) - kEfforts.begin());
}

std::string_view nearest_effort(std::string_view wanted, std::span<const std::string_view> accepted) {
  if (level_of(wanted) == std::ssize(kEfforts)) {
    throw std::invalid_argument(fmt::format("the reasoning effort must be one of none, {}", fmt::join(kEfforts, ", ")));
  }
  if (accepted.empty()) return {};
  // A tie goes to the higher level.
  return std::ranges::min(accepted, {}, [&](std::string_view effort) {
    return std::pair(std::abs(level_of(effort) - level_of(wanted)), -level_of(effort));
  });
}

}  // namespace

Thinking resolve_thinking(Thinking thinking, const jinja::Value& template_kwargs,
                          std::span<const std::string_view> accepted) {
  const jinja::Value enabled = template_kwargs.member("enable_thinking");
  if (enabled.is(Type::Bool)) {
    thinking.enabled = thinking.enabled.value_or(enabled.truthy());
  } else if (!enabled.is(Type::Undefined) && !enabled.is(Type::None)) {
    throw std::invalid_argument("chat_template_kwargs.enable_thinking must be true or false");
  }
  const jinja::Value effort = template_kwargs.member("reasoning_effort");
  if (thinking.effort.empty() && effort.truthy()) thinking.effort = jinja::to_text(effort);
  if (thinking.budget.value_or(0) < 0) throw std::invalid_argument("the thinking budget must not be negative");

  if (thinking.effort == "none" || thinking.budget == 0) return {.enabled = false};
  if (!thinking.effort.empty() || thinking.budget) thinking.enabled = thinking.enabled.value_or(true);
  if (!thinking.effort.empty()) thinking.effort = nearest_effort(thinking.effort, accepted);
  return thinking;
}

std::optional<int> thinking_budget(std::optional<int> budget, std::optional<int> max_tokens) {
  if (!budget || !max_tokens) return budget;
  const int output = std::max(*max_tokens, 0);
  return std::min(*budget, std::max(output - std::clamp(output / 4, 4, 1024), 0));
}

}  // namespace outrider
