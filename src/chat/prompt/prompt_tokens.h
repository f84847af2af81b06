// From a prompt's text to its tokens.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "chat/jinja/text.h"
#include "engine/generator.h"
#include "text/tokenizer.h"

namespace outrider {

// Only the template's own text can spell a control token, and only if all of the spelling is its own.
std::vector<TokenId> encode_prompt(const Tokenizer& tokenizer, const jinja::Text& prompt);

// For a prompt so long that counting its tokens would keep the client waiting.
class FarTooLong : public PromptTooLong {
 public:
  FarTooLong(std::size_t estimate, int context_tokens);
  int estimated_tokens;
};

// Throws FarTooLong if these parts of a prompt have over 1 MiB, over 8 bytes for each token of context, and, going by
// a sample, more tokens than the context.
void refuse_far_too_long(const Tokenizer& tokenizer, std::span<const std::string_view> texts, int context_tokens);

}  // namespace outrider
