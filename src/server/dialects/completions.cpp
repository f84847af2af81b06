// OpenAI's Completions: POST /v1/completions.
#include <array>

#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"
#include "server/dialects/sampling_fields.h"
#include "text/utf8.h"

namespace outrider {
namespace {

class CompletionWriter final : public ReplyWriter {
 public:
  CompletionWriter(const Field& body, const ServedModel& model, const Request& request)
      : model_(model),
        stream_(body["stream"].flag_or(false)),
        usage_apart_(body["stream_options"]["include_usage"].flag_or(false)),
        with_logprobs_(request.top_logprobs.has_value()) {
    if (!body["echo"].flag_or(false)) return;
    text_ = model.chat->tokenizer().decode(request.prompt);
    if (with_logprobs_) add_logprob({.token = request.prompt.front()}, false);
  }

  std::string begin() override { return stream_ ? heartbeat() : ""; }

  void score(std::span<const GeneratedToken> prompt_scores) override {
    for (const GeneratedToken& token : prompt_scores) add_logprob(token, true);
  }

  std::string add(std::span<const ReplyEvent> events) override {
    for (const ReplyEvent& event : events) {
      text_ += event.text;
      if (with_logprobs_) score(event.tokens);
    }
    return stream_ && !events.empty() ? data_event(take_reply(nullptr)) : "";
  }

  std::string heartbeat() override { return data_event(envelope(choice("", nullptr, nullptr))); }

  std::string finish(const Outcome& outcome) override {
    Json reply = take_reply(openai_finish_reason(outcome.end));
    if (!stream_) return dump(with_openai_totals(std::move(reply), outcome));
    return openai_last_events(std::move(reply), outcome, usage_apart_ ? envelope(Json::array()) : Json());
  }

  std::string fail(const ApiError& error) override { return "data: " + openai_error_body(error) + "\n\n"; }

 private:
  // Part of a character is spelled as OpenAI does, so that two such tokens stay different keys.
  [[nodiscard]] std::string spelling(TokenId token) const {
    const std::string_view bytes = model_.chat->tokenizer().token_bytes(token);
    if (to_valid_utf8(bytes) == bytes) return std::string(bytes);
    std::string escaped = "bytes:";
    for (const unsigned char byte : bytes) {
      escaped += {'\\', 'x', "0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    return escaped;
  }

  void add_logprob(const GeneratedToken& token, bool scored) {
    Json top = scored ? Json::object() : Json();
    for (const TokenLogprob& other : token.alternatives) {
      top.emplace(spelling(other.token), finite_logprob(other.logprob));
    }
    logprobs_["tokens"].push_back(spelling(token.token));
    logprobs_["token_ids"].push_back(token.token);
    logprobs_["token_logprobs"].push_back(scored ? Json(finite_logprob(token.logprob)) : Json());
    logprobs_["top_logprobs"].push_back(std::move(top));
    logprobs_["text_offset"].push_back(characters_);
    for (const char byte : model_.chat->tokenizer().token_bytes(token.token)) characters_ += (byte & 0xc0) != 0x80;
  }

  static Json choice(std::string text, Json logprobs, Json finish_reason) {
    return Json::array({{{"index", 0},
                         {"text", std::move(text)},
                         {"logprobs", std::move(logprobs)},
                         {"finish_reason", std::move(finish_reason)}}});
  }

  [[nodiscard]] Json envelope(Json choices) const {
    return {{"id", id_},
            {"object", "text_completion"},
            {"created", created_},
            {"model", model_.name},
            {"choices", std::move(choices)}};
  }

  Json take_reply(Json finish_reason) {
    return envelope(choice(std::exchange(text_, {}), std::exchange(logprobs_, {}), std::move(finish_reason)));
  }

  const ServedModel& model_;
  bool stream_;
  bool usage_apart_;
  bool with_logprobs_;
  std::string id_ = unique_id("cmpl-");
  std::int64_t created_ = unix_seconds();
  std::string text_;  // not yet sent
  Json logprobs_;
  int characters_ = 0;
};

std::vector<TokenId> read_prompt(const Field& prompt, const ServedModel& model) {
  const Tokenizer& tokenizer = model.chat->tokenizer();
  if (!prompt.is_array()) {
    const std::string text = prompt.text();
    refuse_far_too_long(tokenizer, std::array<std::string_view, 1>{text}, model.generator->context_tokens());
    return tokenizer.encode(text);
  }
  const std::vector<Field> items = prompt.items();
  if (!items.empty() && !items.front().is_number()) {
    if (items.size() > 1) prompt.reject("holds several prompts; send each as a request of its own");
    return read_prompt(items.front(), model);
  }
  std::vector<TokenId> tokens;
  tokens.reserve(items.size());
  for (const Field& item : items) tokens.push_back(item.integer(0, tokenizer.size() - 1));
  return tokens;
}

Job read(const Field& body, const ServedModel& model) {
  refuse_unsupported(body);
  refuse_chat_fields(body);
  Conversation limits;
  read_limits(body, model.chat->tokenizer(), limits);
  std::vector<TokenId> prompt = read_prompt(body["prompt"], model);
  if (prompt.empty()) body["prompt"].reject("must not be empty");
  Job job = make_job(body, model, model.chat->prepare_completion(std::move(prompt), limits));
  Request& request = job.prepared.request;
  if (body["logprobs"] && body["logprobs"].json() != "false") {
    request.top_logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
    request.score_prompt = body["echo"].flag_or(false);
  }
  job.writer = std::make_unique<CompletionWriter>(body, model, request);
  return job;
}

}  // namespace

const Dialect kCompletions{.name = "completions", .read = read, .overflow = openai_overflow};

}  // namespace outrider
