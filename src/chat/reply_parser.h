#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chat/conversation.h"
#include "chat/reply.h"
#include "text/tokenizer.h"

namespace outrider {
namespace grammar {
struct Grammar;
}  // namespace grammar

// Turns generated tokens into events. <think> and <tool_call> count as markup only as single tokens, never by their
// spelling. Apart from where the text is cut into events, the result does not depend on how tokens arrive.
class ReplyParser {
 public:
  struct Options {
    bool raw = false;  // a plain completion: everything is Content
    bool starts_in_reasoning = false;
    bool exact_answer = false;  // of the line breaks after the reasoning, only the template's two are dropped
    std::vector<Tool> tools;    // with none, calls are text
    std::shared_ptr<const grammar::Grammar> grammar;  // if one holds the calls
    bool parallel_calls = true;
    std::vector<std::string> stop;  // at most 64, of at most 4096 bytes each
    std::vector<TokenId> stop_tokens;
  };

  ReplyParser(const Tokenizer& tokenizer, const Options& options);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Events never join the text of separate tokens unless it had to be held back.
  std::vector<ReplyEvent> push(std::span<const GeneratedToken> tokens);
  // Releases what was held back. Call it once, also after stopped().
  std::vector<ReplyEvent> finish(FinishReason reason);

  // The reply is over before the engine knows it (a stop string, or a call too many): cancel the request.
  [[nodiscard]] bool stopped() const;
  [[nodiscard]] ReplyEnd end() const;  // after finish()
  [[nodiscard]] const std::string& stop_string() const;
  [[nodiscard]] int tokens_read() const;  // leaves out those pushed after it stopped
  [[nodiscard]] int reasoning_tokens() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace outrider
