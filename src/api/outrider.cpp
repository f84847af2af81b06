#include "outrider/outrider.h"

#include <fmt/core.h>

#include <deque>
#include <random>
#include <stdexcept>
#include <utility>

#include "chat/chat_format.h"
#include "chat/prompt/images.h"
#include "engine/engine.h"
#include "engine/ranks/loaded_ranks.h"
#include "engine/startup/tuning_file.h"
#include "engine/updates.h"
#include "formats/hub/resolve.h"
#include "formats/hub/settings.h"
#include "model/checkpoint/checkpoint.h"
#include "text/utf8.h"

namespace outrider {
namespace {

DeviceChoice device_of(LlmOptions::Device device) {
  if (device == LlmOptions::Device::Auto) return DeviceChoice::Auto;
  return device == LlmOptions::Device::Cpu ? DeviceChoice::Cpu : DeviceChoice::Cuda;
}

Role role_of(ChatMessage::Role role) {
  if (role == ChatMessage::Role::User) return Role::User;
  return role == ChatMessage::Role::System ? Role::System : Role::Assistant;
}

Conversation conversation_of(const ChatRequest& request, const Engine& engine) {
  if (request.messages.empty()) throw std::invalid_argument("messages must hold at least one message");
  Conversation conversation{.thinking = {.enabled = request.think},
                            .stop = request.stop,
                            .max_tokens = request.max_tokens,
                            .context_tokens = engine.context_tokens()};
  for (const ChatMessage& message : request.messages) {
    std::string marks;
    for (std::size_t i = 0; i < message.images.size(); ++i) {
      const std::string name = fmt::format("messages[{}].images[{}]", conversation.messages.size(), i);
      marks += add_image(conversation, engine.image_reader()->read(message.images[i], name));
    }
    conversation.messages.push_back({.role = role_of(message.role), .content = marks + to_valid_utf8(message.content)});
  }
  if (!request.json_schema.empty()) {
    conversation.response_format = {.kind = ResponseFormat::Kind::JsonSchema, .schema = request.json_schema};
  }
  return conversation;
}

}  // namespace

class ChatStream::State {
 public:
  State(std::shared_ptr<Engine> engine, PreparedRequest prepared)
      : engine_(std::move(engine)),
        parser_(std::move(prepared.parser)),
        result_{.seed = prepared.request.sampling.seed},
        updates_(*engine_, std::move(prepared.request)) {}

  std::optional<ChatPiece> next() {
    while (pieces_.empty() && !ended_) {
      for (const TimedUpdate& timed : updates_.take(std::chrono::hours(1))) read(timed.update);
    }
    if (pieces_.empty()) {
      if (failure_) throw std::runtime_error(*failure_);
      drained_ = true;
      return std::nullopt;
    }
    ChatPiece piece = std::move(pieces_.front());
    pieces_.pop_front();
    return piece;
  }

  void cancel() { updates_.cancel(); }

  [[nodiscard]] const ChatResult& result() const {
    if (!drained_) throw std::logic_error("a reply has no result until next() has given nothing");
    return result_;
  }

 private:
  void read(const Update& update) {
    if (!parser_.stopped()) keep(parser_.push(update.tokens));
    if (parser_.stopped()) cancel();
    if (update.summary) finish(*update.summary);
  }

  void keep(std::vector<ReplyEvent> events) {
    for (ReplyEvent& event : events) {
      pieces_.push_back({.text = std::move(event.text), .is_reasoning = event.kind == ReplyEvent::Kind::Reasoning});
    }
  }

  void finish(const Summary& summary) {
    // At a stop string the engine is cancelled, and the reply is whole.
    const FinishReason reason = parser_.stopped() ? FinishReason::Stop : summary.reason;
    keep(parser_.finish(summary.reason));
    ended_ = true;
    if (reason == FinishReason::Failed) failure_ = summary.error;
    if (reason == FinishReason::Length) result_.end = ChatResult::End::Length;
    if (reason == FinishReason::Cancelled) result_.end = ChatResult::End::Cancelled;
    result_.prompt_tokens = summary.prompt_tokens;
    result_.cached_tokens = summary.cached_tokens;
    result_.reply_tokens = parser_.tokens_read();
    result_.drafted_tokens = summary.speculation.total.drafted;
    result_.accepted_tokens = summary.speculation.total.accepted;
  }

  std::shared_ptr<Engine> engine_;
  ReplyParser parser_;
  ChatResult result_;
  Updates updates_;
  std::deque<ChatPiece> pieces_;
  std::optional<std::string> failure_;
  bool ended_ = false;
  bool drained_ = false;
};

ChatStream::ChatStream(std::unique_ptr<State> state) : state_(std::move(state)) {}
ChatStream::ChatStream(ChatStream&&) noexcept = default;
ChatStream& ChatStream::operator=(ChatStream&&) noexcept = default;
ChatStream::~ChatStream() = default;

std::optional<ChatPiece> ChatStream::next() { return state_->next(); }
void ChatStream::cancel() { state_->cancel(); }
const ChatResult& ChatStream::result() const { return state_->result(); }

struct Llm::Parts {
  ChatFormat chat;
  std::shared_ptr<Engine> engine;
  std::vector<std::string> notes;
};

Llm::Llm(const std::string& model, const LlmOptions& options) {
  if (options.threads < 0) throw std::invalid_argument("threads must be 0 or more");
  std::vector<std::string> notes;
  EngineOptions engine_options{.device = device_of(options.device),
                               .threads = options.threads,
                               .context_tokens = options.context_tokens,
                               .max_requests = options.max_requests};
  engine_options.images = options.images;
  engine_options.image_max_tokens = options.image_max_tokens;
  engine_options.tuning_file = hub::user_cache_folder() / kTuningFile;
  const auto read_chat = [&](const std::filesystem::path& files) {
    ChatFormat format{Checkpoint(files)};
    engine_options.token_count = format.tokenizer().size();
    return format;
  };
  const auto check = [&](const std::filesystem::path& stand_in) {
    read_chat(stand_in);
    LoadedRanks::check(stand_in, engine_options);
  };
  const hub::Reporter reporter{.note = [&](const std::string& line) { notes.push_back(line); }};
  const std::filesystem::path path =
      hub::resolve_model(model, reporter, {.check = check, .tower = options.images}).path;
  ChatFormat chat = read_chat(path);
  auto engine = std::make_shared<Engine>(path, engine_options);
  notes.insert(notes.end(), engine->notes().begin(), engine->notes().end());
  parts_ = std::make_shared<const Parts>(
      Parts{.chat = std::move(chat), .engine = std::move(engine), .notes = std::move(notes)});
}

ChatStream Llm::submit(const ChatRequest& request) const {
  PreparedRequest prepared = parts_->chat.prepare(conversation_of(request, *parts_->engine));
  check_images(prepared.request);
  Sampling& sampling = prepared.request.sampling;
  sampling.temperature = request.temperature.value_or(sampling.temperature);
  sampling.top_k = request.top_k.value_or(sampling.top_k);
  sampling.top_p = request.top_p.value_or(sampling.top_p);
  sampling.seed = request.seed.value_or(std::random_device()());
  return ChatStream(std::make_unique<ChatStream::State>(parts_->engine, std::move(prepared)));
}

int Llm::context_tokens() const { return parts_->engine->context_tokens(); }
const std::vector<std::string>& Llm::notes() const { return parts_->notes; }

}  // namespace outrider
