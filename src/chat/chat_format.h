#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <vector>

#include "chat/conversation.h"
#include "chat/generation_config.h"
#include "chat/reply_parser.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace outrider {

class Checkpoint;

struct ChatSettings {
  std::string chat_template;  // if empty, only completions work
  std::string bos_token;      // for the template
  std::string eos_token;
  std::vector<TokenId> stop_tokens;
  Sampling sampling;  // the model's recommended values
  GenerationConfig generation;
};

Tokenizer read_tokenizer(const Checkpoint& checkpoint);
ChatSettings read_chat_settings(const Checkpoint& checkpoint, const Tokenizer& tokenizer);

struct PreparedRequest {
  Request request;  // the caller goes on to set the seed, the sampling fields it was given, logprobs...
  ReplyParser parser;
  std::vector<std::string>
      notes;  // what was repaired or could not be enforced, for the client and the log; no message text
};

// How one model's conversations become tokens, and its tokens replies. Copies share their state, and any thread may use
// them. Whatever is wrong with a request is a std::invalid_argument that names it.
class ChatFormat {
 public:
  explicit ChatFormat(const Checkpoint& checkpoint);
  ChatFormat(const Tokenizer& tokenizer, const ChatSettings& settings);

  // A large schema may take a while. If `cancelled` fires meanwhile, this throws std::runtime_error.
  [[nodiscard]] PreparedRequest prepare(const Conversation& conversation, const std::stop_token& cancelled = {}) const;
  // Of `limits`, only stop, max_tokens, token_rules and response_format count.
  [[nodiscard]] PreparedRequest prepare_completion(std::vector<TokenId> prompt, const Conversation& limits) const;
  // These do the slow part of the two above once. What they give makes a request for each of many replies.
  [[nodiscard]] std::function<PreparedRequest()> prepare_choices(const Conversation& conversation,
                                                                 const std::stop_token& cancelled) const;
  [[nodiscard]] std::function<PreparedRequest(std::vector<TokenId>)> prepare_completions(
      const Conversation& limits, const std::stop_token& cancelled) const;
  // The prompt of prepare(), without the cost of a grammar.
  [[nodiscard]] std::vector<TokenId> prompt_tokens(const Conversation& conversation) const;

  [[nodiscard]] const Tokenizer& tokenizer() const;
  [[nodiscard]] const ChatSettings& settings() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace outrider
