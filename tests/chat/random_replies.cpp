// Reads cases from standard input, one JSON object a line:
//   {"schema": ..., "call": false, "strict": true, "count": 24, "texts": ["..."]}
// In place of the schema, a case may have a "regex", a "grammar" or "choices".
// For each it prints a line with "refused" and why, or else with the "notes", the "replies" (the answers, or a forced
// tool's arguments, of those among `count` random replies that finish), and for each text whether it is "allowed" as
// the answer. A constraint that contradicts itself or leaves no token is a "fault", and one that is past its limits has
// "failed".
#include <algorithm>
#include <iostream>
#include <stdexcept>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/pocket.h"

namespace outrider {
namespace {

using jinja::List;
using jinja::Value;

Conversation conversation_for(const Value& asked) {
  Conversation conversation{.messages = {{.content = "Go"}}, .thinking = {.enabled = false}};
  ResponseFormat& format = conversation.response_format;
  if (asked.has_key("regex")) format = {ResponseFormat::Kind::Regex, asked.member("regex").as_string()};
  if (asked.has_key("grammar")) format = {ResponseFormat::Kind::Gbnf, asked.member("grammar").as_string()};
  if (asked.has_key("choices")) {
    format.kind = ResponseFormat::Kind::Choice;
    for (const Value& choice : List(asked.member("choices").as_list())) format.choices.push_back(choice.as_string());
  }
  if (!asked.has_key("schema")) return conversation;
  const std::string schema = jinja::to_json(asked.member("schema"));
  const bool strict = asked.member("strict").truthy();
  if (asked.member("call").truthy()) {
    conversation.tools = {{.name = "f", .parameters = schema, .strict = strict}};
    conversation.tool_choice = {.mode = ToolChoice::Mode::Named, .name = "f"};
  } else {
    format = {.kind = ResponseFormat::Kind::JsonSchema, .schema = schema, .strict = strict};
  }
  return conversation;
}

Value run(const Value& asked) {
  const Conversation conversation = conversation_for(asked);
  PreparedRequest first = pocket_format().prepare(conversation);
  List notes;
  for (const std::string& note : first.notes) notes.push_back(Value::string(note));
  List replies;
  std::mt19937 random(1);
  for (auto count = asked.member("count").as_int(); count > 0; --count) {
    PreparedRequest prepared = pocket_format().prepare(conversation);
    const Reply reply = random_reply(prepared, random);
    if (reply.end == ReplyEnd::Length) continue;
    replies.push_back(Value::string(conversation.tools.empty() ? reply.content : reply.calls.at(0).arguments));
  }
  List allowed;
  for (const Value& text : List(asked.member("texts").as_list())) {
    std::vector<TokenId> tokens = pocket_tokenizer().encode_plain(text.as_string());
    tokens.push_back(first.request.stop_tokens[0]);
    Constraint& constraint = *first.request.constraint;
    const auto refused = std::ranges::find_if_not(tokens, [&](TokenId token) { return constraint.accept(token); });
    allowed.push_back(Value::boolean(refused == tokens.end()));
    if (tokens.size() <= 16) {
      constraint.undo(static_cast<int>(refused - tokens.begin()));
    } else {
      first = pocket_format().prepare(conversation);
    }
  }
  return Value::dict(
      {{"notes", Value::list(notes)}, {"replies", Value::list(replies)}, {"allowed", Value::list(allowed)}});
}

}  // namespace
}  // namespace outrider

int main() {
  using outrider::jinja::Value;
  for (std::string line; std::getline(std::cin, line);) {
    Value result;
    try {
      result = outrider::run(outrider::jinja::parse_json(line));
    } catch (const std::invalid_argument& error) {
      result = Value::dict({{"refused", Value::string(error.what())}});
    } catch (const std::logic_error& error) {
      result = Value::dict({{"fault", Value::string(error.what())}});
    } catch (const std::runtime_error& error) {
      result = Value::dict({{"failed", Value::string(error.what())}});
    }
    std::cout << outrider::jinja::to_json(result, {.ensure_ascii = true}) << '\n' << std::flush;
  }
}
