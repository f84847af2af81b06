// llama.cpp's POST /infill, which editors call to complete code at the cursor.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <optional>
#include <utility>

#include "server/dialects/raw_prompt.h"
#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"
#include "server/dialects/sampling_fields.h"

namespace outrider {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kMaxResponseFields = 64;

// Ends a suggestion at a line that leaves its block, or at the end of a line once its time is up.
class LineLimits {
 public:
  explicit LineLimits(const Field& body)
      : least_indent_(body["n_indent"] ? body["n_indent"].integer(0, kNoCap) : 0),
        time_(body["t_max_predict_ms"] ? body["t_max_predict_ms"].integer(-1, kNoCap) : 0) {}

  // Gives the part of the next text that is within the limits.
  std::string_view keep(std::string_view text) {
    if (!began_) began_ = Clock::now();
    std::size_t kept = 0;
    for (; kept < text.size() && !reached_; ++kept) {
      const char c = text[kept];
      if (indent_ && (c == ' ' || c == '\t')) {
        ++*indent_;
        continue;
      }
      reached_ = indent_ && *indent_ < least_indent_;
      if (reached_) break;
      indent_ = c == '\n' ? std::optional(0) : std::nullopt;
      reached_ = c == '\n' && time_.count() > 0 && Clock::now() - *began_ > time_;
    }
    return text.substr(0, kept);
  }

  [[nodiscard]] bool reached() const { return reached_; }

 private:
  int least_indent_;
  std::chrono::milliseconds time_;
  std::optional<Clock::time_point> began_;
  std::optional<int> indent_;  // while a line after the first has only blanks
  bool reached_ = false;
};

// A path such as timings/prompt_n is a key as it stands. One that leads nowhere is left out.
Json select_fields(const Json& reply, const std::vector<std::string>& paths) {
  Json selected = Json::object();
  for (const std::string& path : paths) {
    const Json* value = &reply;
    for (std::size_t at = 0; value != nullptr && at <= path.size();) {
      const std::size_t end = std::min(path.find('/', at), path.size());
      const auto member = value->find(path.substr(at, end - at));
      value = member == value->end() ? nullptr : &*member;
      at = end + 1;
    }
    if (value != nullptr) selected[path] = *value;
  }
  if (reply.contains("warnings")) selected["warnings"] = reply["warnings"];
  return selected;
}

class InfillWriter final : public ReplyWriter {
 public:
  InfillWriter(const Field& body, const ServedModel& model, const Job& job)
      : model_(model),
        limits_(body),
        stream_(job.stream),
        with_tokens_(body["return_tokens"].flag_or(false) || stream_),
        with_logprobs_(job.prepared.request.top_logprobs.has_value()),
        prompt_(job.prepared.request.prompt),
        settings_(llama_settings(job.prepared.request.sampling, job.prepared.request.max_tokens)) {
    const Field fields = body["response_fields"];
    if (fields.size() > kMaxResponseFields) fields.reject(fmt::format("has more than {} paths", kMaxResponseFields));
    for (const Field& path : fields.items()) fields_.push_back(path.text());
    settings_["seed"] = job.prepared.request.sampling.seed;
  }

  std::string begin() override { return heartbeat(); }

  std::string add(std::span<const ReplyEvent> events) override {
    for (const ReplyEvent& event : events) {
      const std::string_view kept = limits_.keep(event.text);
      if (kept.empty()) continue;
      text_ += kept;
      has_new_line_ = has_new_line_ || kept.find('\n') != std::string_view::npos;
      tokens_.insert(tokens_.end(), event.tokens.begin(), event.tokens.end());
      predicted_ += static_cast<int>(event.tokens.size());
    }
    return stream_ && !text_.empty() ? data_event(take_reply(false)) : "";
  }

  [[nodiscard]] bool is_full() const override { return limits_.reached(); }

  std::string heartbeat() override { return data_event(take_reply(false)); }

  std::string finish(const Outcome& ending) override {
    Outcome outcome = ending;
    if (limits_.reached()) {
      outcome.end = ReplyEnd::Length;
      outcome.stop_string.clear();
    } else {
      predicted_ = outcome.output_tokens;
    }
    outcome.output_tokens = predicted_;
    const bool at_limit = outcome.end == ReplyEnd::Length;
    Json reply = take_reply(true);
    reply.update({{"model", model_.name},
                  {"generation_settings", settings_},
                  {"prompt", model_.chat->tokenizer().decode(prompt_)},
                  {"has_new_line", has_new_line_},
                  {"truncated", at_limit && std::ssize(prompt_) + predicted_ >= model_.generator->context_tokens()},
                  {"stop_type", at_limit                              ? "limit"
                                : outcome.end == ReplyEnd::StopString ? "word"
                                                                      : "eos"},
                  {"stopping_word", outcome.stop_string},
                  {"tokens_cached", outcome.summary.cached_tokens}});
    add_diagnostics(reply, outcome);
    if (!fields_.empty()) reply = select_fields(reply, fields_);
    return stream_ ? data_event(reply) : dump(reply);
  }

  std::string fail(const ApiError& error) override { return "data: " + openai_error_body(error) + "\n\n"; }

 private:
  Json take_reply(bool last) {
    Json reply = {{"index", 0},   {"content", std::exchange(text_, {})}, {"tokens", Json::array()},
                  {"stop", last}, {"tokens_predicted", predicted_},      {"tokens_evaluated", prompt_.size()}};
    const std::vector<GeneratedToken> tokens = std::exchange(tokens_, {});
    for (const GeneratedToken& token : tokens) {
      if (with_tokens_) reply["tokens"].push_back(token.token);
    }
    if (with_logprobs_) {
      append_logprobs(reply["completion_probabilities"] = Json::array(), tokens, model_.chat->tokenizer());
    }
    return reply;
  }

  const ServedModel& model_;
  LineLimits limits_;
  bool stream_;
  bool with_tokens_;
  bool with_logprobs_;
  std::vector<TokenId> prompt_;
  Json settings_;
  std::vector<std::string> fields_;
  std::string text_;  // not yet sent
  std::vector<GeneratedToken> tokens_;
  int predicted_ = 0;
  bool has_new_line_ = false;
};

std::vector<NamedFile> read_other_files(const Field& list, const ServedModel& model) {
  std::vector<NamedFile> files;
  std::vector<std::string_view> texts;
  for (const Field& item : list.items()) files.push_back({item["filename"].text_or("other"), item["text"].text()});
  for (const NamedFile& file : files) texts.insert(texts.end(), {file.name, file.text});
  refuse_far_too_long(model.chat->tokenizer(), texts, model.generator->context_tokens());
  return files;
}

Job read(const Field& body, const ServedModel& model) {
  refuse_unsupported(body, {"n_indent", "n_probs", "response_fields", "return_tokens", "t_max_predict_ms"});
  for (const char* name : {"echo", "logprobs"}) {
    if (is_on(body[name])) body[name].reject("is not supported by this route");
  }
  Conversation limits = read_raw_limits(body, model);
  const InfillTokens marks = begin_infill(body["input_suffix"], model, limits);
  std::vector<TokenId> prompt =
      other_files_prompt(model.chat->tokenizer(), marks, read_other_files(body["input_extra"], model));
  std::vector<TokenId> prefix = read_raw_prompt(body["input_prefix"], model, true);
  // Editors send the cursor's line apart, as the prompt.
  if (body["prompt"]) std::ranges::copy(read_raw_prompt(body["prompt"], model, true), std::back_inserter(prefix));
  std::ranges::copy(infill_prompt(marks, prefix, read_raw_prompt(body["input_suffix"], model, true)),
                    std::back_inserter(prompt));

  Job job = make_job(body, model,
                     [prepare = model.chat->prepare_completions(limits, model.cancelled),
                      prompt = std::move(prompt)](int) { return prepare(prompt); });
  if (is_on(body["n_probs"])) job.prepared.request.top_logprobs = body["n_probs"].integer(0, kMaxTopLogprobs);
  if (body["samplers"].json().find(R"("infill")") != std::string::npos) {
    job.prepared.notes.emplace_back("the sampler infill is not supported, and is not applied");
  }
  job.writer = std::make_unique<InfillWriter>(body, model, job);
  return job;
}

}  // namespace

const Dialect kInfill{.name = "infill", .read = read, .overflow = openai_overflow};

}  // namespace outrider
