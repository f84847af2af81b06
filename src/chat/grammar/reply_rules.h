#pragma once

#include <cstddef>
#include <stop_token>
#include <string>
#include <vector>

#include "chat/conversation.h"
#include "chat/grammar/reply_constraint.h"

namespace outrider {

inline constexpr std::size_t kMaxSchemaBytes = std::size_t{2} << 20U;
inline constexpr std::size_t kMaxChoiceBytes = std::size_t{1} << 20U;

// The part of make_reply_rules() that a plain completion needs.
void add_answer_rules(const ResponseFormat& format, const std::stop_token& cancelled, ReplyRules& rules,
                      std::vector<std::string>& notes);

// The rules that a request's response format, tools and tool choice set. A strict schema that cannot be enforced is a
// std::invalid_argument. Of any other, the notes name what is not enforced.
ReplyRules make_reply_rules(const Conversation& conversation, bool json_calls, const std::stop_token& cancelled,
                            std::vector<std::string>& notes);

}  // namespace outrider
