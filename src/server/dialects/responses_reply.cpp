// OpenAI's Responses, coming out.
#include "server/dialects/responses_reply.h"

#include "server/dialects/reply_json.h"

namespace outrider {
namespace {

using Kind = ReplyEvent::Kind;

// Longer settings are not repeated in the response, which every heartbeat carries.
constexpr std::size_t kMaxEchoedBytes = 1024;

Json usage(const Outcome& outcome) {
  return {{"input_tokens", outcome.summary.prompt_tokens},
          {"input_tokens_details", {{"cached_tokens", outcome.summary.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", outcome.output_tokens},
          {"output_tokens_details", {{"reasoning_tokens", outcome.reasoning_tokens}}},
          {"total_tokens", outcome.summary.prompt_tokens + outcome.output_tokens}};
}

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const Field& body, const ServedModel& model, ClientTools tools, bool with_logprobs)
      : tokenizer_(model.chat->tokenizer()),
        stream_(body["stream"].flag_or(false)),
        with_logprobs_(with_logprobs),
        tools_(std::move(tools)),
        response_{{"id", unique_id("resp_")},
                  {"object", "response"},
                  {"created_at", unix_seconds()},
                  {"status", "in_progress"},
                  {"model", model.name},
                  {"output", Json::array()},
                  {"error", nullptr},
                  {"incomplete_details", nullptr},
                  {"usage", nullptr},
                  {"store", false},
                  {"tools", Json::array()},
                  {"tool_choice", "auto"},
                  {"parallel_tool_calls", true}} {
    for (const char* name :
         {"tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens", "metadata"}) {
      const std::string value = body[name].json();
      if (!value.empty() && value.size() <= kMaxEchoedBytes) {
        Json parsed = Json::parse(value, nullptr, false);
        if (!parsed.is_discarded()) response_[name] = std::move(parsed);
      }
    }
  }

  std::string begin() override {
    emit("response.created", {{"response", response_}});
    return heartbeat();
  }

  std::string add(std::span<const ReplyEvent> events) override {
    for (const auto& [event, pieces] : join_pieces(events)) {
      if (event.kind == Kind::CallEnd) {
        close_item(true);
        continue;
      }
      if (event.kind != Kind::CallArguments && event.kind != item_kind_) open_item(event);
      if (event.kind != Kind::CallStart) extend_item(event);
    }
    return std::exchange(events_, {});
  }

  std::string heartbeat() override {
    emit("response.in_progress", {{"response", response_}});
    return std::exchange(events_, {});
  }

  std::string finish(const Outcome& outcome) override {
    const bool whole = outcome.end != ReplyEnd::Length;
    close_item(whole);
    response_["status"] = whole ? "completed" : "incomplete";
    if (!whole) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["output"] = std::move(output_);
    response_["usage"] = usage(outcome);
    add_diagnostics(response_, outcome);
    if (!stream_) return dump(response_);
    emit(whole ? "response.completed" : "response.incomplete", {{"response", std::move(response_)}});
    return std::exchange(events_, {});
  }

  std::string fail(const ApiError& error) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", error.code.empty() ? "server_error" : error.code}, {"message", error.what()}};
    emit("response.failed", {{"response", response_}});
    return std::exchange(events_, {});
  }

 private:
  void emit(const char* type, const Json& fields) {
    if (!stream_) return;
    Json event = {{"type", type}, {"sequence_number", sequence_++}};
    event.update(fields);
    events_ += typed_event(event);
  }

  void emit_within_item(const char* type, Json fields) {
    fields["item_id"] = item_["id"];
    fields["output_index"] = output_.size();
    if (item_kind_ != Kind::CallStart) fields["content_index"] = 0;
    emit(type, fields);
  }

  [[nodiscard]] Json text_part() const {
    if (item_kind_ == Kind::Reasoning) return {{"type", "reasoning_text"}, {"text", text_}};
    return {{"type", "output_text"}, {"text", text_}, {"annotations", Json::array()}, {"logprobs", logprobs_}};
  }

  Json new_call(const std::string& name) {
    const auto found = tools_.find(name);
    const ClientTool tool = found == tools_.end() ? ClientTool{name} : found->second;
    custom_ = tool.custom;
    arguments_key_ = tool.item_key;
    if (arguments_key_ != nullptr)
      return {{"type", tool.name + "_call"}, {"id", unique_id("fc_")}, {"call_id", unique_id("call_")}};
    Json call = {{"type", custom_ ? "custom_tool_call" : "function_call"},
                 {"id", unique_id(custom_ ? "ctc_" : "fc_")},
                 {"call_id", unique_id("call_")},
                 {"name", tool.name},
                 {custom_ ? "input" : "arguments", ""}};
    if (!tool.group.empty()) call["namespace"] = tool.group;
    return call;
  }

  // A built-in tool's item has no events for its arguments, so it is sent once it is whole.
  [[nodiscard]] bool in_built_in_call() const { return item_kind_ == Kind::CallStart && arguments_key_ != nullptr; }

  void announce_item() { emit("response.output_item.added", {{"output_index", output_.size()}, {"item", item_}}); }

  void open_item(const ReplyEvent& event) {
    close_item(item_kind_ != Kind::CallStart);
    item_kind_ = event.kind;
    if (event.kind == Kind::Reasoning) {
      item_ = {{"type", "reasoning"}, {"id", unique_id("rs_")}, {"summary", Json::array()}, {"content", Json::array()}};
    } else if (event.kind == Kind::Content) {
      item_ = {{"type", "message"}, {"id", unique_id("msg_")}, {"role", "assistant"}, {"content", Json::array()}};
    } else {
      item_ = new_call(event.text);
    }
    item_["status"] = "in_progress";
    if (!in_built_in_call()) announce_item();
    if (event.kind != Kind::CallStart) emit_within_item("response.content_part.added", {{"part", text_part()}});
  }

  void extend_item(const ReplyEvent& event) {
    text_ += event.text;
    if (event.kind == Kind::Reasoning) {
      emit_within_item("response.reasoning_text.delta", {{"delta", event.text}});
    } else if (event.kind == Kind::Content) {
      Json logprobs = Json::array();
      if (with_logprobs_) append_logprobs(logprobs, event.tokens, tokenizer_);
      logprobs_.insert(logprobs_.end(), logprobs.begin(), logprobs.end());
      emit_within_item("response.output_text.delta", {{"delta", event.text}, {"logprobs", std::move(logprobs)}});
    } else if (!custom_ && !in_built_in_call()) {
      emit_within_item("response.function_call_arguments.delta", {{"delta", event.text}});
    }
  }

  void close_item(bool whole) {
    if (!item_kind_) return;
    const bool built_in = in_built_in_call();
    if (built_in && whole) complete_built_in_call();
    item_["status"] = whole ? "completed" : "incomplete";
    if (item_kind_ == Kind::CallStart) {
      if (!built_in) close_call(whole);
    } else {
      close_text();
    }
    // Clients run a call when they are told that its item is done.
    if (whole || item_kind_ != Kind::CallStart) {
      emit("response.output_item.done", {{"output_index", output_.size()}, {"item", item_}});
    }
    if (whole || !built_in) output_.push_back(std::exchange(item_, {}));
    item_kind_.reset();
    text_.clear();
    logprobs_.clear();
  }

  void close_text() {
    if (item_kind_ == Kind::Reasoning) {
      emit_within_item("response.reasoning_text.done", {{"text", text_}});
    } else {
      emit_within_item("response.output_text.done", {{"text", text_}, {"logprobs", logprobs_}});
    }
    item_["content"].push_back(text_part());
    emit_within_item("response.content_part.done", {{"part", item_["content"].back()}});
  }

  void complete_built_in_call() {
    Json arguments = Json::parse(text_, nullptr, false);
    if (!arguments.is_object()) arguments = Json::object();
    if (item_["type"] == "tool_search_call") item_["execution"] = "client";
    if (item_["type"] == "local_shell_call") {
      arguments.emplace("type", "exec");
      arguments.emplace("env", Json::object());
    }
    item_[arguments_key_] = std::move(arguments);
    announce_item();
  }

  void close_call(bool whole) {
    if (!custom_) item_["arguments"] = text_;
    if (!whole) return;
    if (custom_) {
      item_["input"] = custom_input(text_);
      emit_within_item("response.custom_tool_call_input.delta", {{"delta", item_["input"]}});
      emit_within_item("response.custom_tool_call_input.done", {{"input", item_["input"]}});
    } else {
      emit_within_item("response.function_call_arguments.done", {{"name", item_["name"]}, {"arguments", text_}});
    }
  }

  const Tokenizer& tokenizer_;
  bool stream_;
  bool with_logprobs_;
  ClientTools tools_;
  Json response_;
  Json output_ = Json::array();
  std::string events_;  // not yet sent
  int sequence_ = 0;

  // The item being written.
  std::optional<Kind> item_kind_;
  Json item_;
  bool custom_ = false;
  const char* arguments_key_ = nullptr;  // of a built-in tool
  std::string text_;
  Json logprobs_ = Json::array();
};

}  // namespace

std::unique_ptr<ReplyWriter> make_response_writer(const Field& body, const ServedModel& model, ClientTools tools,
                                                  bool with_logprobs) {
  return std::make_unique<ResponseWriter>(body, model, std::move(tools), with_logprobs);
}

}  // namespace outrider
