// OpenAI's Chat Completions: POST /v1/chat/completions.
#include "server/dialects/choice_set.h"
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

// What the writers of a reply's choices have in common.
struct ChatReply {
  const ServedModel& model;
  ChoiceSet choices;
  ClientTools tools;
  bool stream;
  bool with_spans;
  bool with_logprobs;
};

class ChatWriter final : public ReplyWriter {
 public:
  ChatWriter(std::shared_ptr<ChatReply> reply, int index) : reply_(std::move(reply)), index_(index) {}

  std::string begin() override { return data_event(chunk({{"role", "assistant"}, {"content", ""}})); }

  std::string add(std::span<const ReplyEvent> events) override {
    std::string out;
    for (const auto& [event, pieces] : join_pieces(events)) {
      if (hold_custom_call(event, out) || event.kind == Kind::CallEnd) continue;
      if (!reply_->stream) {
        collect(event);
      } else if (event.kind == Kind::CallStart || event.kind == Kind::CallArguments) {
        out += data_event(call_chunk(event));
      } else {
        Json reply = chunk({{text_key(event.kind), event.text}});
        collect_logprobs(event);
        reply["choices"][0]["logprobs"] = std::exchange(logprobs_, {});
        if (reply_->with_spans) reply["draft_spans"] = draft_spans(pieces);
        out += data_event(reply);
      }
    }
    return out;
  }

  std::string heartbeat() override { return data_event(chunk(Json::object())); }

  std::string finish(const Outcome& outcome) override {
    return reply_->choices.finish(reply_->stream ? piece(Json::object()) : whole_choice(), outcome);
  }

  std::string fail(const ApiError& error) override { return "data: " + openai_error_body(error) + "\n\n"; }

 private:
  [[nodiscard]] Json piece(Json delta) const {
    return {{"index", index_}, {"delta", std::move(delta)}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
  }

  [[nodiscard]] Json chunk(Json delta) const { return reply_->choices.chunk(piece(std::move(delta))); }

  [[nodiscard]] Json call_chunk(const ReplyEvent& event) const {
    Json call = {{"index", event.call}};
    call.update(event.kind == Kind::CallStart ? new_call(event.text) : Json{{"function", {{"arguments", event.text}}}});
    return chunk({{"tool_calls", Json::array({std::move(call)})}});
  }

  // A custom tool's raw input is known only once its call is whole. Returns false for any other event.
  bool hold_custom_call(const ReplyEvent& event, std::string& out) {
    if (event.kind == Kind::CallStart) {
      const auto tool = reply_->tools.find(event.text);
      custom_call_.reset();
      if (tool != reply_->tools.end() && tool->second.custom) custom_call_ = {.name = event.text};
    }
    if (!custom_call_ || event.kind == Kind::Content) return false;
    if (event.kind == Kind::CallArguments) custom_call_->arguments += event.text;
    if (event.kind != Kind::CallEnd) return true;
    Json call = {{"id", unique_id("call_")},
                 {"type", "custom"},
                 {"custom", {{"name", custom_call_->name}, {"input", custom_input(custom_call_->arguments)}}}};
    if (reply_->stream) {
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
    if (!reply_->with_logprobs) return;
    logprobs_.emplace("content", Json::array());
    append_logprobs(*logprobs_.emplace(text_key(event.kind), Json::array()).first, event.tokens,
                    reply_->model.chat->tokenizer());
  }

  Json whole_choice() {
    if (message_.contains("tool_calls") && message_["content"].get_ref<std::string&>().empty()) {
      message_["content"] = nullptr;
    }
    if (reply_->with_logprobs) logprobs_.emplace("content", Json::array());
    return {{"index", index_}, {"message", std::move(message_)}, {"logprobs", std::move(logprobs_)}};
  }

  std::shared_ptr<ChatReply> reply_;
  int index_;
  std::optional<ToolCall> custom_call_;  // being written
  Json message_ = {{"role", "assistant"}, {"content", ""}};
  Json logprobs_;  // not yet sent
};

Job read(const Field& body, const ServedModel& model) {
  ChatRequestReader reader(body, model, {"best_of", "n", "n_cmpl"});
  const int count = read_choice_count(body);
  reader.history().read_messages(body["messages"]);
  ClientTools tools = reader.finish();
  Job job = reader.prepare();
  const int alternatives = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].flag_or(false)) {
    job.prepared.request.top_logprobs = alternatives;
  } else if (alternatives > 0) {
    body["top_logprobs"].reject("needs logprobs to be true");
  }
  job.choices_per_prompt = count;
  const auto reply =
      std::make_shared<ChatReply>(ChatReply{.model = model,
                                            .choices = {body, job, model.name, unique_id("chatcmpl-"),
                                                        job.stream ? "chat.completion.chunk" : "chat.completion"},
                                            .tools = std::move(tools),
                                            .stream = job.stream,
                                            .with_spans = body["stream_options"]["include_draft_spans"].flag_or(false),
                                            .with_logprobs = job.prepared.request.top_logprobs.has_value()});
  job.make_writer = [reply](int index, const Request&) { return std::make_unique<ChatWriter>(reply, index); };
  job.writer = job.make_writer(0, job.prepared.request);
  return job;
}

}  // namespace

const Dialect kChatCompletions{.name = "chat", .read = read, .overflow = openai_overflow};

}  // namespace outrider
