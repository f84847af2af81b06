#include "server/reply_defaults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

namespace outrider {
namespace {

// A request can say these things without the template's own word for them, and still has the last word.
bool is_overruled(const Field& argument, const Thinking& asked, bool speaks_of_thinking) {
  if (argument.key() == "preserve_thinking") return asked.preserve.has_value();
  const bool is_switch = argument.key() == "enable_thinking" ||
                         (argument.key() == "reasoning_effort" && argument.is_string() && argument.text() == "none");
  return is_switch && speaks_of_thinking;
}

std::string member_text(const Field& member) {
  return fmt::format("{}:{}", json_string(member.key()), member ? member.json() : "null");
}

}  // namespace

void apply_defaults(const ReplyDefaults& defaults, const Field& kwargs, Conversation& conversation) {
  Thinking& thinking = conversation.thinking;
  const bool speaks_of_thinking = thinking.enabled.has_value() || !thinking.effort.empty() ||
                                  thinking.budget.has_value() || kwargs["enable_thinking"] ||
                                  kwargs["reasoning_effort"];
  if (!defaults.template_kwargs.empty()) {
    const JsonNode own = parse_request_json(defaults.template_kwargs);
    const std::vector<Field> asked = kwargs.members();
    std::vector<std::string> members;
    for (const Field& argument : Field(own).members()) {
      if (std::ranges::count(asked, argument.key(), &Field::key) == 0 &&
          !is_overruled(argument, thinking, speaks_of_thinking)) {
        members.push_back(member_text(argument));
      }
    }
    for (const Field& argument : asked) members.push_back(member_text(argument));
    conversation.template_kwargs = fmt::format("{{{}}}", fmt::join(members, ","));
  }
  if (!speaks_of_thinking) thinking.enabled = defaults.think;
  if (!thinking.budget && thinking.enabled != false) thinking.budget = defaults.think_budget;
  conversation.max_tokens = capped(conversation.max_tokens, defaults);
}

std::optional<int> capped(std::optional<int> max_tokens, const ReplyDefaults& defaults) {
  if (!defaults.max_tokens) return max_tokens;
  return std::min(max_tokens.value_or(kNoCap), *defaults.max_tokens);
}

}  // namespace outrider
