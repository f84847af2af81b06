// Prompts that go through no chat template.
#pragma once

#include <vector>

#include "chat/infill_prompt.h"
#include "server/dialects/dialect.h"

namespace outrider {

// Text, or a list of token ids and texts. With `as_text`, no spelling in it becomes a control token. Throws FarTooLong.
std::vector<TokenId> read_raw_prompt(const Field& prompt, const ServedModel& model, bool as_text);

// Refuses the field if the model cannot fill in the middle. The tokens that end such a reply are added to `limits`.
InfillTokens begin_infill(const Field& field, const ServedModel& model, Conversation& limits);

// What a request without messages says of its replies: their limits and their form.
Conversation read_raw_limits(const Field& body, const ServedModel& model);

}  // namespace outrider
