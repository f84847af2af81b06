// OpenAI's Completions: POST /v1/completions.
#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "server/dialects/choice_set.h"
#include "server/dialects/raw_prompt.h"
#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"
#include "server/dialects/sampling_fields.h"
#include "text/utf8.h"

namespace outrider {
namespace {

constexpr std::size_t kMaxPromptTokens = std::size_t{1} << 22U;  // of all of a request's prompts

class CompletionWriter final : public ReplyWriter {
 public:
  CompletionWriter(const ServedModel& model, std::shared_ptr<ChoiceSet> choices, int index, bool stream, bool echo,
                   const Request& request)
      : model_(model),
        choices_(std::move(choices)),
        index_(index),
        stream_(stream),
        with_logprobs_(request.top_logprobs.has_value() && !request.score_prompt) {
    if (!echo) return;
    text_ = model.chat->tokenizer().decode(request.prompt);
    if (request.score_prompt) add_logprob({.token = request.prompt.front()}, false);
  }

  std::string begin() override { return heartbeat(); }

  void score(std::span<const GeneratedToken> tokens) override {
    for (const GeneratedToken& token : tokens) add_logprob(token, true);
  }

  std::string add(std::span<const ReplyEvent> events) override {
    for (const ReplyEvent& event : events) {
      text_ += event.text;
      if (with_logprobs_) score(event.tokens);
    }
    return stream_ && !events.empty() ? data_event(choices_->chunk(take_choice())) : "";
  }

  std::string heartbeat() override { return data_event(choices_->chunk(choice("", nullptr))); }

  std::string finish(const Outcome& outcome) override { return choices_->finish(take_choice(), outcome); }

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

  [[nodiscard]] Json choice(std::string text, Json logprobs) const {
    return {
        {"index", index_}, {"text", std::move(text)}, {"logprobs", std::move(logprobs)}, {"finish_reason", nullptr}};
  }

  Json take_choice() { return choice(std::exchange(text_, {}), std::exchange(logprobs_, {})); }

  const ServedModel& model_;
  std::shared_ptr<ChoiceSet> choices_;
  int index_;
  bool stream_;
  bool with_logprobs_;  // of the tokens in the text; a scored prompt has all of them from score()
  std::string text_;    // not yet sent
  Json logprobs_;
  int characters_ = 0;
};

// A list with a token id in it is one prompt, and any other list holds several.
std::vector<Field> list_prompts(const Field& field, int choices_per_prompt) {
  std::vector<Field> items = field.is_array() ? field.items() : std::vector<Field>();
  if (items.empty() || std::ranges::any_of(items, &Field::is_number)) return {field};
  if (std::ssize(items) * choices_per_prompt > kMaxChoices) {
    field.reject(fmt::format("holds too many prompts: their number times n may be at most {}", kMaxChoices));
  }
  return items;
}

// No prompt is begun until all are known to fit.
std::vector<std::vector<TokenId>> read_prompts(const Field& body, const ServedModel& model, Conversation& limits) {
  std::optional<InfillTokens> marks;
  std::vector<TokenId> suffix;
  if (const Field field = body["suffix"]; is_on(field)) {
    if (body["echo"].flag_or(false)) field.reject("cannot be used with echo");
    marks = begin_infill(field, model, limits);
    suffix = read_raw_prompt(field, model, true);
  }
  const int context = model.generator->context_tokens();
  std::vector<std::vector<TokenId>> prompts;
  std::size_t tokens = 0;
  for (const Field& field : list_prompts(body["prompt"], read_choice_count(body))) {
    if (model.cancelled.stop_requested()) throw std::runtime_error("the request was cancelled");
    std::vector<TokenId> prompt = read_raw_prompt(field, model, marks.has_value());
    if (marks) prompt = infill_prompt(*marks, prompt, suffix);
    if (prompt.empty()) field.reject("must not be empty");
    if (std::ssize(prompt) >= context) throw openai_overflow(static_cast<int>(prompt.size()), context);
    tokens += prompt.size();
    if (tokens > kMaxPromptTokens)
      body["prompt"].reject(fmt::format("has more than {} tokens in all", kMaxPromptTokens));
    prompts.push_back(std::move(prompt));
  }
  return prompts;
}

Job read(const Field& body, const ServedModel& model) {
  refuse_unsupported(body, {"best_of", "n", "n_cmpl", "suffix"});
  Conversation limits = read_raw_limits(body, model);
  std::vector<std::vector<TokenId>> prompts = read_prompts(body, model, limits);
  const auto count = static_cast<int>(prompts.size());
  Job job = make_job(body, model,
                     [prepare = model.chat->prepare_completions(limits, model.cancelled),
                      prompts = std::move(prompts)](int prompt) { return prepare(prompts[prompt]); });
  job.prompts = count;
  job.choices_per_prompt = read_choice_count(body);
  const bool echo = body["echo"].flag_or(false);
  Request& first = job.prepared.request;
  if (body["logprobs"] && body["logprobs"].json() != "false") {
    first.top_logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
    first.score_prompt = echo;
  }
  const auto choices = std::make_shared<ChoiceSet>(body, job, model.name, unique_id("cmpl-"), "text_completion");
  job.make_writer = [&model, choices, stream = job.stream, echo](int index, const Request& request) {
    return std::make_unique<CompletionWriter>(model, choices, index, stream, echo, request);
  };
  job.writer = job.make_writer(0, first);
  return job;
}

}  // namespace

const Dialect kCompletions{.name = "completions", .read = read, .overflow = openai_overflow};

}  // namespace outrider
