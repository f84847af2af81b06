#pragma once

#include <cstddef>

#include "chat/conversation.h"
#include "engine/request.h"

namespace outrider {

inline constexpr std::size_t kMaxBannedSequences = 1024;  // of more than one token

// Puts the rules on top of the request's constraint and stop tokens. Where the two together would allow no token, the
// rules give way for that token. Throws std::invalid_argument past the limit.
void add_token_rules(Request& request, TokenRules rules, int vocabulary);

}  // namespace outrider
