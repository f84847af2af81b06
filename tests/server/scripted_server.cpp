// The real server, tokenizer and chat template in front of a generator that says what it is told to.
//
// scripted_server MODEL FOLDER [OPTIONS_JSON]
//
// Each request takes the first of FOLDER/replies/*.json (see Reply), or, if there is none, repeats its own prompt.
// What the generator was asked, and what was cancelled, is appended to FOLDER/record.jsonl.
#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>

#include "chat/chat_format.h"
#include "model/checkpoint/checkpoint.h"
#include "server/server.h"

namespace outrider {
namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

struct Reply {
  std::string text;  // followed by the end of the turn
  int tokens_per_update = 3;
  int first_delay_ms = 0;
  int delay_ms = 0;
  bool endless = false;  // repeats the text
  std::string failure;   // in place of the end of the turn
  bool fatal = false;    // the failure is the generator's, for good
  bool stuck = false;    // cannot be cancelled
  bool queue_full = false;
  int cached_tokens = 0;
};
// NOLINTNEXTLINE(readability-identifier-naming)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Reply, text, tokens_per_update, first_delay_ms, delay_ms, endless,
                                                failure, fatal, stuck, queue_full, cached_tokens)

class ScriptedGenerator final : public Generator {
 public:
  ScriptedGenerator(const Tokenizer& tokenizer, const std::filesystem::path& folder, int context)
      : tokenizer_(tokenizer), replies_(folder / "replies"), record_(folder / "record.jsonl"), context_(context) {}

  RequestId submit(Request request, Listener listener) override {
    const int prompt_tokens = static_cast<int>(request.prompt.size());
    if (prompt_tokens >= context_) throw PromptTooLong("too long");
    const std::scoped_lock lock(mutex_);
    Running running{.listener = std::move(listener), .summary = {.prompt_tokens = prompt_tokens}};
    running.tokens = request.prompt;
    if (take_reply(running.reply)) {
      if (running.reply.queue_full) throw QueueFull("the queue is full");
      record(describe(request));
      running.tokens = tokenizer_.encode(running.reply.text);
      if (!running.reply.endless && running.reply.failure.empty()) {
        running.tokens.push_back(*tokenizer_.find_added("<|im_end|>"));
      }
    }
    running.limit = std::min(request.max_tokens.value_or(context_), context_ - prompt_tokens);
    running.due = Clock::now() + Milliseconds(running.reply.first_delay_ms);
    running.summary.cached_tokens = running.reply.cached_tokens;
    running_.emplace(++last_id_, std::move(running));
    wake();
    return last_id_;
  }

  void cancel(RequestId id) override {
    const std::scoped_lock lock(mutex_);
    const auto found = running_.find(id);
    if (found == running_.end() || found->second.reply.stuck) return;
    record({{"event", "cancel"}, {"generated", found->second.summary.generated_tokens}});
    found->second.cancelled = true;
    found->second.due = Clock::now();
    wake();
  }

  [[nodiscard]] int context_tokens() const override { return context_; }
  [[nodiscard]] EngineStats stats() const override {
    const std::scoped_lock lock(mutex_);
    return {.running = static_cast<int>(running_.size())};
  }
  [[nodiscard]] std::optional<std::string> failure() const override {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

 private:
  struct Running {
    Listener listener;
    Summary summary;
    Reply reply;
    std::vector<TokenId> tokens;
    int limit = 0;
    Clock::time_point due;
    bool cancelled = false;
  };

  bool take_reply(Reply& reply) const {
    const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(replies_), {});
    if (files.empty()) return false;
    const std::filesystem::path first = std::ranges::min(files);
    reply = Json::parse(std::ifstream(first));
    std::filesystem::remove(first);
    return true;
  }

  [[nodiscard]] Json describe(const Request& request) const {
    const Sampling& sampling = request.sampling;
    return {{"event", "submit"},
            {"prompt", tokenizer_.decode(request.prompt)},
            {"tokens", request.prompt},
            {"max_tokens", request.max_tokens.value_or(-1)},
            {"temperature", sampling.temperature},
            {"top_k", sampling.top_k},
            {"top_p", sampling.top_p},
            {"min_p", sampling.min_p},
            {"presence_penalty", sampling.presence_penalty},
            {"frequency_penalty", sampling.frequency_penalty},
            {"repetition_penalty", sampling.repetition_penalty},
            {"logit_bias", sampling.logit_bias},
            {"seed", sampling.seed},
            {"cache_scope", request.cache_scope},
            {"speculation", request.speculation},
            {"constrained", request.constraint != nullptr}};
  }

  void record(const Json& event) { record_ << event << '\n' << std::flush; }

  void wake() {
    changed_ = true;
    wake_.notify_all();
  }

  // All but the first token of an update count as drafted.
  static Update step(Running& running) {
    Summary& summary = running.summary;
    const int length = static_cast<int>(running.tokens.size());
    const int end = running.reply.endless ? running.limit : std::min(running.limit, length);
    Update update;
    for (int i = 0; i < running.reply.tokens_per_update && summary.generated_tokens < end && !running.cancelled; ++i) {
      update.tokens.push_back({.token = running.tokens[summary.generated_tokens++ % length], .drafted = i > 0});
    }
    running.due = Clock::now() + Milliseconds(running.reply.delay_ms);
    if (running.cancelled) {
      summary.reason = FinishReason::Cancelled;
    } else if (summary.generated_tokens < end) {
      return update;
    } else if (!running.reply.failure.empty()) {
      summary.reason = FinishReason::Failed;
      summary.error = running.reply.failure;
    } else if (running.reply.endless || end < length) {
      summary.reason = FinishReason::Length;
    }
    update.summary = summary;
    return update;
  }

  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      const auto next = std::ranges::min_element(running_, {}, [](const auto& entry) { return entry.second.due; });
      const Clock::time_point due = next == running_.end() ? Clock::now() + std::chrono::hours(1) : next->second.due;
      if (due > Clock::now()) {
        wake_.wait_until(lock, stop, due, [this] { return std::exchange(changed_, false); });
        continue;
      }
      Update update = step(next->second);
      Listener listener = next->second.listener;
      if (update.summary && next->second.reply.fatal) failure_ = update.summary->error;
      if (update.summary) running_.erase(next);
      lock.unlock();
      std::exchange(listener, {})(std::move(update));
      lock.lock();
    }
  }

  const Tokenizer& tokenizer_;
  std::filesystem::path replies_;
  std::ofstream record_;
  int context_;
  mutable std::mutex mutex_;
  std::condition_variable_any wake_;
  bool changed_ = false;
  std::map<RequestId, Running> running_;
  RequestId last_id_ = 0;
  std::optional<std::string> failure_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

ServerOptions read_options(const Json& given) {
  ServerOptions options{.port = 0};
  options.api_keys = given.value("api_keys", options.api_keys);
  options.allowed_hosts = given.value("allowed_hosts", options.allowed_hosts);
  options.allowed_origins = given.value("allowed_origins", options.allowed_origins);
  options.max_body_bytes = given.value("max_body_bytes", options.max_body_bytes);
  options.max_in_flight_bytes = given.value("max_in_flight_bytes", options.max_in_flight_bytes);
  options.max_connections = given.value("max_connections", options.max_connections);
  options.heartbeat = Milliseconds(given.value("heartbeat_ms", options.heartbeat.count()));
  options.io_timeout = Milliseconds(given.value("io_timeout_ms", options.io_timeout.count()));
  options.shutdown_grace = Milliseconds(given.value("shutdown_grace_ms", options.shutdown_grace.count()));
  const Json defaults = given.value("defaults", Json::object());
  if (defaults.contains("think")) options.defaults.think = defaults["think"].get<bool>();
  if (defaults.contains("think_budget")) options.defaults.think_budget = defaults["think_budget"].get<int>();
  if (defaults.contains("max_tokens")) options.defaults.max_tokens = defaults["max_tokens"].get<int>();
  options.defaults.template_kwargs = defaults.value("template_kwargs", "");
  return options;
}

void serve(const std::filesystem::path& model, const std::filesystem::path& folder, const Json& options) {
  Server server(read_options(options));
  const auto announce = [&] { std::cerr << "listening on " << server.url() << '\n'; };
  // A test holds up the loading for as long as this file exists.
  if (std::filesystem::exists(folder / "loading")) announce();
  while (std::filesystem::exists(folder / "loading")) std::this_thread::sleep_for(Milliseconds(20));

  std::filesystem::create_directories(folder / "replies");
  const ChatFormat chat{Checkpoint(model)};
  ScriptedGenerator generator(chat.tokenizer(), folder, options.value("context", 1 << 17));
  const ServedModel served{.generator = &generator, .chat = &chat, .sampling = {.temperature = 0.5, .top_k = 20}};
  server.serve({{.names = {"scripted"}, .load = [&] { return OwnedModel{.served = served}; }}}, announce);
}

}  // namespace
}  // namespace outrider

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: scripted_server MODEL FOLDER [OPTIONS_JSON]\n";
    return 2;
  }
  try {
    outrider::serve(argv[1], argv[2], outrider::Json::parse(argc > 3 ? argv[3] : "{}"));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
