#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/jinja/template.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace outrider {

struct Prompt {
  std::vector<TokenId> tokens;
  bool in_reasoning = false;  // it ends inside <think>
  bool json_calls = false;    // the template shows calls as JSON, and not as tags
  std::vector<std::string> notes;
  std::vector<PromptImage> images;
};

// Turns conversations into prompts through a model's template, whose abilities it finds out by trying it.
class PromptWriter {
 public:
  // `variables` are given to every rendering.
  PromptWriter(const Tokenizer& tokenizer, std::string_view source, jinja::Variables variables);

  [[nodiscard]] Prompt write(const Conversation& conversation) const;

 private:
  [[nodiscard]] jinja::Text render(const std::vector<Message>& messages, const std::vector<Tool>& tools,
                                   jinja::Variables variables, bool add_generation_prompt = true) const;
  [[nodiscard]] jinja::Value message_value(const Message& message, bool first) const;

  Tokenizer tokenizer_;
  jinja::Template template_;
  jinja::Variables variables_;
  bool knows_late_system_ = true;
  bool knows_tools_ = false;
  bool json_calls_ = false;
  bool knows_thinking_ = false;
  std::vector<std::string_view> efforts_;
};

}  // namespace outrider
