// OpenAI's Chat Completions: POST /v1/chat/completions.
#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"

namespace outrider {
namespace {

using Kind = ReplyEvent::Kind;

const char* text_key(Kind kind) { return kind == Kind::Reasoning ? "reasoning_content" : "content"; }

Json new_call(const std::string& name) {
  return {{"id", unique_id("call_")}, {"type", "function"}, {"function", {{"name", name}, {"arguments", ""}}}};
}

// Cuts the text where its tokens change between drafted and not.
Json draft_spans(std::span<const ReplyEvent> pieces) {
  Json spans = Json::array();
  for (const ReplyEvent& event : pieces) {
    const bool drafted = !event.tokens.empty() && event.tokens.back().drafted;
    if (spans.empty() || spans.back()["drafted"] != drafted) spans.push_back({{"text", ""}, {"drafted", drafted}});
    spans.back()["text"].get_ref<std::string&>() += event.text;
  }
  return spans;
}

class ChatWriter final : public ReplyWriter {
 public:
  ChatWriter(const Field& body, const ServedModel& model)
      : model_(model),
        stream_(body["stream"].flag_or(false)),
        usage_apart_(body["stream_options"]["include_usage"].flag_or(false)),
        with_spans_(body["stream_options"]["include_draft_spans"].flag_or(false)),
        with_logprobs_(body["logprobs"].flag_or(false)) {}

  std::string begin() override { return stream_ ? data_event(chunk({{"role", "assistant"}, {"content", ""}})) : ""; }

  std::string add(std::span<const ReplyEvent> events) override {
    std::string out;
    for (const auto& [event, pieces] : join_pieces(events)) {
      if (event.kind == Kind::CallEnd) continue;
      if (!stream_) {
        collect(event);
      } else if (event.kind == Kind::CallStart || event.kind == Kind::CallArguments) {
        out += data_event(call_chunk(event));
      } else {
        Json reply = chunk({{text_key(event.kind), event.text}});
        collect_logprobs(event);
        reply["choices"][0]["logprobs"] = std::exchange(logprobs_, {});
        if (with_spans_) reply["draft_spans"] = draft_spans(pieces);
        out += data_event(reply);
      }
    }
    return out;
  }

  std::string heartbeat() override { return data_event(chunk(Json::object())); }

  std::string finish(const Outcome& outcome) override {
    Json reply = stream_ ? chunk(Json::object()) : whole_reply();
    reply["choices"][0]["finish_reason"] = openai_finish_reason(outcome.end);
    if (!stream_) return dump(with_openai_totals(std::move(reply), outcome));
    return openai_last_events(std::move(reply), outcome, usage_apart_ ? envelope(Json::array()) : Json());
  }

  std::string fail(const ApiError& error) override { return "data: " + openai_error_body(error) + "\n\n"; }

 private:
  [[nodiscard]] Json envelope(Json choices) const {
    return {{"id", id_},
            {"object", stream_ ? "chat.completion.chunk" : "chat.completion"},
            {"created", created_},
            {"model", model_.name},
            {"choices", std::move(choices)}};
  }

  [[nodiscard]] Json chunk(Json delta) const {
    return envelope(
        Json::array({{{"index", 0}, {"delta", std::move(delta)}, {"logprobs", nullptr}, {"finish_reason", nullptr}}}));
  }

  [[nodiscard]] Json call_chunk(const ReplyEvent& event) const {
    Json call = {{"index", event.call}};
    call.update(event.kind == Kind::CallStart ? new_call(event.text) : Json{{"function", {{"arguments", event.text}}}});
    return chunk({{"tool_calls", Json::array({std::move(call)})}});
  }

  void collect(const ReplyEvent& event) {
    if (event.kind == Kind::CallStart) {
      message_["tool_calls"].push_back(new_call(event.text));
    } else if (event.kind == Kind::CallArguments) {
      message_["tool_calls"].back()["function"]["arguments"].get_ref<std::string&>() += event.text;
    } else {
      message_.emplace(text_key(event.kind), "").first->get_ref<std::string&>() += event.text;
      collect_logprobs(event);
    }
  }

  void collect_logprobs(const ReplyEvent& event) {
    if (!with_logprobs_) return;
    logprobs_.emplace("content", Json::array());
    append_logprobs(*logprobs_.emplace(text_key(event.kind), Json::array()).first, event.tokens,
                    model_.chat->tokenizer());
  }

  Json whole_reply() {
    if (message_.contains("tool_calls") && message_["content"].get_ref<std::string&>().empty()) {
      message_["content"] = nullptr;
    }
    if (with_logprobs_) logprobs_.emplace("content", Json::array());
    return envelope(
        Json::array({{{"index", 0}, {"message", std::move(message_)}, {"logprobs", std::move(logprobs_)}}}));
  }

  const ServedModel& model_;
  bool stream_;
  bool usage_apart_;
  bool with_spans_;
  bool with_logprobs_;
  std::string id_ = unique_id("chatcmpl-");
  std::int64_t created_ = unix_seconds();
  Json message_ = {{"role", "assistant"}, {"content", ""}};
  Json logprobs_;  // not yet sent
};

Message read_message(const Field& field, Draft& draft) {
  Message message{.role = read_role(field["role"]),
                  .content = draft.read_content(field["content"]),
                  .tool_call_id = field["tool_call_id"].text_or("")};
  const Field reasoning = field.any_of("reasoning_content", "reasoning");
  if (reasoning.is_string()) message.reasoning = reasoning.text();
  for (const Field& call : field["tool_calls"].items()) {
    message.tool_calls.push_back({.name = call["function"]["name"].text_or(""),
                                  .arguments = read_arguments(call["function"]["arguments"]),
                                  .id = call["id"].text_or("")});
  }
  return message;
}

Job read(const Field& body, const ServedModel& model) {
  Draft draft;
  Conversation& conversation = draft.conversation;
  for (const Field& message : body["messages"].items()) conversation.messages.push_back(read_message(message, draft));
  if (conversation.messages.empty()) body["messages"].reject("must hold at least one message");
  for (const Field& tool : body["tools"].items()) {
    if (tool["type"].text_or("function") == "function") {
      conversation.tools.push_back(read_tool(tool["function"], "parameters"));
    } else {
      draft.note("a tool that is not a function was left out");
    }
  }
  read_openai_tool_choice(body, conversation);
  read_thinking(body, conversation);
  conversation.thinking.effort =
      read_effort(body["reasoning_effort"] ? body["reasoning_effort"] : body["reasoning"]["effort"]);
  conversation.response_format = read_response_format(body["response_format"]);
  conversation.stop = read_stop(body["stop"]);
  conversation.max_tokens = read_max_tokens(body.any_of("max_completion_tokens", "max_tokens"));

  PreparedRequest prepared = draft.prepare(body, model);
  const int alternatives = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].flag_or(false)) {
    prepared.request.top_logprobs = alternatives;
  } else if (alternatives > 0) {
    body["top_logprobs"].reject("needs logprobs to be true");
  }
  return {std::move(prepared), body["stream"].flag_or(false), std::make_unique<ChatWriter>(body, model)};
}

}  // namespace

const Dialect kChatCompletions{.name = "chat", .read = read, .overflow = openai_overflow};

}  // namespace outrider
