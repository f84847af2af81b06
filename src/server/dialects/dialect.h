// What each API translates to: a Job going in, and a ReplyWriter for what comes out.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chat/chat_format.h"
#include "chat/prompt/prompt_tokens.h"
#include "server/api_error.h"
#include "server/request_json.h"
#include "server/server.h"

namespace outrider {

struct Outcome {
  ReplyEnd end = ReplyEnd::Stop;
  std::string stop_string;
  int output_tokens = 0;  // up to where the reply ends, however far the engine had run ahead
  int reasoning_tokens = 0;
  std::uint64_t seed = 0;
  Summary summary;
  std::vector<std::string> warnings;
  int choices = 1;  // of which this is the sum
};

// Writes one choice of a reply. Each method returns the server-sent events that are due. If the reply is not streamed,
// only score(), add() and finish() are called. They return nothing, until the last choice's finish() gives the body.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  virtual std::string begin() = 0;
  // If the prompt is scored: its tokens, and then all of the reply's, also those that have no text. Scorers count back
  // from the last entry.
  virtual void score(std::span<const GeneratedToken> /*tokens*/) {}
  virtual std::string add(std::span<const ReplyEvent> events) = 0;
  // Whether the reply has reached a limit of the writer's own, and is to end.
  [[nodiscard]] virtual bool is_full() const { return false; }
  virtual std::string heartbeat() = 0;
  virtual std::string finish(const Outcome& outcome) = 0;
  virtual std::string fail(const ApiError& error) = 0;
};

// It holds its first choice. Choice `i` answers prompt `i / choices_per_prompt`, with the first one's sampling.
struct Job {
  PreparedRequest prepared;
  bool stream = false;
  bool hides_reasoning = false;
  bool keeps_stop_string = false;
  std::unique_ptr<ReplyWriter> writer;
  int prompts = 1;
  int choices_per_prompt = 1;
  // These two make the other choices.
  std::function<PreparedRequest(int prompt)> prepare_again;
  std::function<std::unique_ptr<ReplyWriter>(int index, const Request& request)> make_writer;
};

struct Dialect {
  const char* name;
  // Throws FarTooLong for a prompt whose tokens would take too long to count.
  Job (*read)(const Field& body, const ServedModel& model);
  // Clients shorten their history only when they meet the wording that they know.
  ApiError (*overflow)(int prompt_tokens, int context_tokens);
  bool overflow_in_stream = false;
};

extern const Dialect kCompletions;
extern const Dialect kChatCompletions;
extern const Dialect kResponses;
extern const Dialect kMessages;
extern const Dialect kInfill;

ApiError estimated_overflow(const Dialect& dialect, const FarTooLong& overflow, int context_tokens);
const char* openai_finish_reason(ReplyEnd end);
ApiError openai_overflow(int prompt_tokens, int context_tokens);
std::string openai_error_body(const ApiError& error);
std::string anthropic_error_body(const ApiError& error);
// The body that answers Anthropic's count_tokens.
std::string count_message_tokens(const Field& body, const ServedModel& model);

}  // namespace outrider
