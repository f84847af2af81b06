#include "server/dialects/raw_prompt.h"

#include <string>
#include <string_view>

#include "server/dialects/format_fields.h"
#include "server/dialects/request_fields.h"
#include "server/dialects/sampling_fields.h"

namespace outrider {

std::vector<TokenId> read_raw_prompt(const Field& prompt, const ServedModel& model, bool as_text) {
  const Tokenizer& tokenizer = model.chat->tokenizer();
  const std::vector<Field> items = prompt.is_array() ? prompt.items() : std::vector{prompt};
  std::vector<std::string> texts;
  for (const Field& item : items) {
    if (!item.is_number() || !prompt.is_array()) texts.push_back(item.text());
  }
  refuse_far_too_long(tokenizer, std::vector<std::string_view>(texts.begin(), texts.end()),
                      model.generator->context_tokens());
  std::vector<TokenId> tokens;
  auto text = texts.begin();
  for (const Field& item : items) {
    if (item.is_number()) {
      tokens.push_back(item.integer(0, tokenizer.size() - 1));
    } else {
      const std::vector<TokenId> own = as_text ? tokenizer.encode_plain(*text++) : tokenizer.encode(*text++);
      tokens.insert(tokens.end(), own.begin(), own.end());
    }
  }
  return tokens;
}

InfillTokens begin_infill(const Field& field, const ServedModel& model, Conversation& limits) {
  const std::optional<InfillTokens> marks = find_infill_tokens(model.chat->tokenizer());
  if (!marks) field.reject("needs a model with tokens for filling in the middle, such as <|fim_prefix|>");
  TokenRules& rules = limits.token_rules;
  if (!rules.ignore_eos) rules.stop_tokens.insert(rules.stop_tokens.end(), marks->stops.begin(), marks->stops.end());
  return *marks;
}

Conversation read_raw_limits(const Field& body, const ServedModel& model) {
  refuse_chat_fields(body);
  Conversation limits{.response_format = read_format(body).format};
  read_limits(body, model.chat->tokenizer(), limits);
  return limits;
}

}  // namespace outrider
