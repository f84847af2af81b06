// A chat request, in no API's dialect. JSON travels as text, so that key order and number spelling survive.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/token.h"

namespace outrider {

namespace vision {
class Image;
}  // namespace vision

// As max_tokens, it also lifts the model's own cap.
inline constexpr int kNoCap = std::numeric_limits<int>::max();

enum class Role : std::uint8_t { System, User, Assistant, Tool };  // "developer" is System

struct ToolCall {
  std::string name;
  std::string arguments;  // JSON as the client sent it; anything else is repaired
  std::string id;         // optional; puts results in the order of their calls
};

struct Message {
  Role role = Role::User;
  std::string content;  // the caller joins text parts and the marks of add_image(), and describes any other part
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  std::string tool_call_id;  // of a Tool message; optional
};

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // a JSON schema; empty if the tool has none
  bool strict = false;     // calls must follow the schema
};

struct ToolChoice {
  enum class Mode : std::uint8_t { Auto, None, Required, Named };
  Mode mode = Mode::Auto;
  std::string name;
  bool parallel = true;
};

struct Thinking {
  std::optional<bool> enabled;   // if unset: what the effort or the budget implies, or else the template's default
  std::string effort;            // empty, none, minimal, low, medium, high, xhigh or max
  std::optional<int> budget;     // in tokens
  std::optional<bool> preserve;  // the reasoning of earlier turns stays in the prompt
};

struct ResponseFormat {
  enum class Kind : std::uint8_t { Text, JsonObject, JsonSchema, Regex, Choice, Gbnf };
  Kind kind = Kind::Text;
  std::string schema;  // or the regex, or the grammar
  bool strict = true;  // what cannot be enforced is refused, and otherwise named in the notes
  std::vector<std::string> choices;

  [[nodiscard]] bool is_json() const { return kind == Kind::JsonObject || kind == Kind::JsonSchema; }
};

// Where a reply ends and what it may not hold, said in tokens. The lists add to the model's own.
struct TokenRules {
  std::vector<TokenId> stop_tokens;
  bool ignore_eos = false;                   // the model's own stop tokens do not end the reply
  std::optional<int> min_tokens;             // that come before a stop token may
  std::optional<int> no_repeat_ngram;        // if above 0, no run of this length comes twice, counting the prompt
  std::vector<TokenId> allowed;              // if not empty, no others
  std::vector<TokenId> banned_first;         // as the reply's first token
  std::vector<std::vector<TokenId>> banned;  // the last token of each cannot follow the others
};

struct Conversation {
  std::vector<Message> messages;  // a last Assistant message with no calls is continued
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  Thinking thinking;
  ResponseFormat response_format;
  std::string template_kwargs;    // a JSON object, or empty; its enable_thinking and reasoning_effort are understood
  std::vector<std::string> stop;  // matched in the answer only
  std::optional<int> max_tokens;  // a thinking budget shrinks to leave room for an answer
  TokenRules token_rules;
  bool continue_last = true;          // if false, a last Assistant message is a finished turn
  bool add_generation_prompt = true;  // false only for a prompt that is shown or counted, and never answered
  // What the template lists, where that is not `tools`: the history itself tells of tools that came or went later.
  std::optional<std::vector<Tool>> listed_tools;
  std::optional<int> context_tokens;  // lets a prompt that plainly cannot fit be refused early, with FarTooLong
  std::vector<std::shared_ptr<const vision::Image>> images;  // see prompt/images.h
};

}  // namespace outrider
