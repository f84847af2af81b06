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
  ChatWriter(const Field& body, const ServedModel& model, ClientTools tools)
      : model_(model),
        tools_(std::move(tools)),
        stream_(body["stream"].flag_or(false)),
        usage_apart_(body["stream_options"]["include_usage"].flag_or(false)),
        with_spans_(body["stream_options"]["include_draft_spans"].flag_or(false)),
        with_logprobs_(body["logprobs"].flag_or(false)) {}

  std::string begin() override { return stream_ ? data_event(chunk({{"role", "assistant"}, {"content", ""}})) : ""; }

  std::string add(std::span<const ReplyEvent> events) override {
    std::string out;
    for (const auto& [event, pieces] : join_pieces(events)) {
      if (hold_custom_call(event, out) || event.kind == Kind::CallEnd) continue;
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

  // A custom tool's raw input is known only once its call is whole. Returns false for any other event.
  bool hold_custom_call(const ReplyEvent& event, std::string& out) {
    if (event.kind == Kind::CallStart) {
      const auto tool = tools_.find(event.text);
      custom_call_.reset();
      if (tool != tools_.end() && tool->second.custom) custom_call_ = {.name = event.text};
    }
    if (!custom_call_ || event.kind == Kind::Content) return false;
    if (event.kind == Kind::CallArguments) custom_call_->arguments += event.text;
    if (event.kind != Kind::CallEnd) return true;
    Json call = {{"id", unique_id("call_")},
                 {"type", "custom"},
                 {"custom", {{"name", custom_call_->name}, {"input", custom_input(custom_call_->arguments)}}}};
    if (stream_) {
      call["index"] = event.call;
      out += data_event(chunk({{"tool_calls", Json::array({std::move(call)})}}));
    } else {
      message_["tool_calls"].push_back(std::move(call));
    }
    custom_call_.reset();
    return true;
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
  ClientTools tools_;
  std::optional<ToolCall> custom_call_;  // being written
  bool stream_;
  bool usage_apart_;
  bool with_spans_;
  bool with_logprobs_;
  std::string id_ = unique_id("chatcmpl-");
  std::int64_t created_ = unix_seconds();
  Json message_ = {{"role", "assistant"}, {"content", ""}};
  Json logprobs_;  // not yet sent
};

Job read(const Field& body, const ServedModel& model) {
  ChatRequestReader reader(body, model);
  reader.history().read_messages(body["messages"]);
  ClientTools tools = reader.finish();
  Job job = reader.prepare();
  const int alternatives = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].flag_or(false)) {
    job.prepared.request.top_logprobs = alternatives;
  } else if (alternatives > 0) {
    body["top_logprobs"].reject("needs logprobs to be true");
  }
  job.writer = std::make_unique<ChatWriter>(body, model, std::move(tools));
  return job;
}

}  // namespace

const Dialect kChatCompletions{.name = "chat", .read = read, .overflow = openai_overflow};

}  // namespace outrider
