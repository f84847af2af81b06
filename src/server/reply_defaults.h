// How the server's own settings for replies meet a request's.
#pragma once

#include <optional>

#include "chat/conversation.h"
#include "server/request_json.h"
#include "server/server.h"

namespace outrider {

// Fills in what a chat request leaves out. `kwargs` is its chat_template_kwargs.
void apply_defaults(const ReplyDefaults& defaults, const Field& kwargs, Conversation& conversation);

// The lower of a request's output cap and the server's.
std::optional<int> capped(std::optional<int> max_tokens, const ReplyDefaults& defaults);

}  // namespace outrider
