#pragma once

#include <memory>

#include "chat/grammar/gbnf.h"
#include "chat/grammar/token_index.h"
#include "chat/grammar/token_matcher.h"

namespace outrider::grammar {

// What a mask costs depends on the reply so far alone, so drafts cannot decide whether one is over the limit.
std::unique_ptr<TokenMatcher> make_gbnf_matcher(std::shared_ptr<const ContextFreeGrammar> grammar,
                                                std::shared_ptr<const TokenIndex> tokens);

}  // namespace outrider::grammar
