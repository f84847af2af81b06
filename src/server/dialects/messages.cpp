// Anthropic's Messages: POST /v1/messages and /v1/messages/count_tokens.
#include <fmt/format.h>

#include <algorithm>

#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"

namespace outrider {
namespace {

using Kind = ReplyEvent::Kind;

// Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
constexpr const char* kSignature = "b3V0cmlkZXI=";

// Adds JSON that is already text, and whose numbers must keep their spelling, to an object.
std::string dump_with(const Json& object, std::string_view key, std::string_view value) {
  std::string text = dump(object);
  text.pop_back();
  return fmt::format(R"({},"{}":{}}})", text, key, value);
}

const char* stop_reason(ReplyEnd end) {
  if (end == ReplyEnd::ToolCalls) return "tool_use";
  if (end == ReplyEnd::StopString) return "stop_sequence";
  return end == ReplyEnd::Length ? "max_tokens" : "end_turn";
}

Json usage(int prompt_tokens, int cached_tokens, int output_tokens) {
  return {{"input_tokens", prompt_tokens - cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", cached_tokens},
          {"output_tokens", output_tokens}};
}

class MessageWriter final : public ReplyWriter {
 public:
  MessageWriter(bool stream, const ServedModel& model, int prompt_tokens)
      : stream_(stream),
        message_{{"id", unique_id("msg_")},
                 {"type", "message"},
                 {"role", "assistant"},
                 {"model", model.name},
                 {"stop_reason", nullptr},
                 {"stop_sequence", nullptr},
                 {"usage", usage(prompt_tokens, 0, 0)}} {}

  std::string begin() override {
    Json message = message_;
    message["content"] = Json::array();
    emit({{"type", "message_start"}, {"message", std::move(message)}});
    return std::exchange(events_, {});
  }

  std::string add(std::span<const ReplyEvent> events) override {
    for (const auto& [event, pieces] : join_pieces(events)) {
      if (event.kind == Kind::CallEnd) {
        close_block(true);
        continue;
      }
      if (event.kind != Kind::CallArguments && event.kind != block_kind_) open_block(event);
      if (event.kind != Kind::CallStart) extend_block(event);
    }
    return std::exchange(events_, {});
  }

  std::string heartbeat() override { return typed_event({{"type", "ping"}}); }

  std::string finish(const Outcome& outcome) override {
    close_block(false);
    const Json ending = {{"stop_reason", stop_reason(outcome.end)},
                         {"stop_sequence", outcome.end == ReplyEnd::StopString ? Json(outcome.stop_string) : Json()}};
    Json reply = stream_ ? Json{{"type", "message_delta"}, {"delta", ending}} : message_;
    reply["usage"] = usage(outcome.summary.prompt_tokens, outcome.summary.cached_tokens, outcome.output_tokens);
    add_diagnostics(reply, outcome);
    if (stream_) return events_ + typed_event(reply) + typed_event({{"type", "message_stop"}});
    reply.update(ending);
    return dump_with(reply, "content", fmt::format("[{}]", fmt::join(blocks_, ",")));
  }

  std::string fail(const ApiError& error) override {
    return "event: error\ndata: " + anthropic_error_body(error) + "\n\n";
  }

 private:
  void emit(const Json& event) {
    if (stream_) events_ += typed_event(event);
  }

  void emit_delta(const char* type, const char* key, const std::string& text) {
    emit({{"type", "content_block_delta"}, {"index", index_}, {"delta", {{"type", type}, {key, text}}}});
  }

  void open_block(const ReplyEvent& event) {
    close_block(false);
    block_kind_ = event.kind;
    if (event.kind == Kind::Reasoning) {
      block_ = {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
    } else if (event.kind == Kind::Content) {
      block_ = {{"type", "text"}, {"text", ""}};
    } else {
      block_ = {{"type", "tool_use"}, {"id", unique_id("toolu_")}, {"name", event.text}, {"input", Json::object()}};
    }
    emit({{"type", "content_block_start"}, {"index", index_}, {"content_block", block_}});
  }

  void extend_block(const ReplyEvent& event) {
    if (!stream_) {
      text_ += event.text;
    } else if (event.kind == Kind::Reasoning) {
      emit_delta("thinking_delta", "thinking", event.text);
    } else if (event.kind == Kind::Content) {
      emit_delta("text_delta", "text", event.text);
    } else {
      emit_delta("input_json_delta", "partial_json", event.text);
    }
  }

  void close_block(bool call_is_whole) {
    if (!block_kind_) return;
    if (block_kind_ == Kind::Reasoning) {
      emit_delta("signature_delta", "signature", kSignature);
      blocks_.push_back(dump({{"type", "thinking"}, {"thinking", text_}, {"signature", kSignature}}));
    } else if (block_kind_ == Kind::Content) {
      blocks_.push_back(dump({{"type", "text"}, {"text", text_}}));
    } else if (call_is_whole) {  // `input` cannot hold half an object, and a client might run a closed one
      block_.erase("input");
      blocks_.push_back(dump_with(block_, "input", text_));
    }
    emit({{"type", "content_block_stop"}, {"index", index_++}});
    block_kind_.reset();
    text_.clear();
  }

  bool stream_;
  Json message_;
  std::string events_;               // not yet sent
  std::vector<std::string> blocks_;  // for a reply that is not streamed
  std::optional<Kind> block_kind_;
  Json block_;
  std::string text_;
  int index_ = 0;
};

void read_conversation(const Field& body, ChatRequestReader& reader) {
  if (body["logprobs"].flag_or(false)) body["logprobs"].reject("is not supported by this route");
  // Here the model thinks only if it is asked to, and Anthropic's effort alone does not ask.
  Thinking& thinking = reader.conversation().thinking;
  if (!thinking.enabled && !thinking.budget && !body["reasoning_effort"] &&
      !body["chat_template_kwargs"]["enable_thinking"]) {
    thinking.enabled = false;
  }
  reader.history().read_messages(body["messages"]);
  reader.finish();
}

Job read(const Field& body, const ServedModel& model) {
  ChatRequestReader reader(body, model);
  read_conversation(body, reader);
  Job job = reader.prepare();
  job.writer = std::make_unique<MessageWriter>(job.stream, model, static_cast<int>(job.prepared.request.prompt.size()));
  return job;
}

ApiError overflow(int prompt_tokens, int context_tokens) {
  return {400, fmt::format("prompt is too long: {} tokens > {} maximum", prompt_tokens,
                           std::min(context_tokens, prompt_tokens - 1))};
}

const char* error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

}  // namespace

const Dialect kMessages{.name = "messages", .read = read, .overflow = overflow};

std::string anthropic_error_body(const ApiError& error) {
  return dump({{"type", "error"}, {"error", {{"type", error_type(error.status)}, {"message", error.what()}}}});
}

std::string count_message_tokens(const Field& body, const ServedModel& model) {
  ChatRequestReader reader(body, model);
  read_conversation(body, reader);
  try {
    return dump({{"input_tokens", model.chat->prompt_tokens(reader.conversation()).size()}});
  } catch (const FarTooLong& overflow) {
    throw estimated_overflow(kMessages, overflow, model.generator->context_tokens());
  }
}

}  // namespace outrider
