#include "server/dialects/reply_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"

namespace outrider {
namespace {

Json counts_json(const DraftCounts& counts) { return {{"drafted", counts.drafted}, {"accepted", counts.accepted}}; }

Json logprob_entry(TokenId token, float logprob, const Tokenizer& tokenizer) {
  const std::string_view bytes = tokenizer.token_bytes(token);
  return {{"token", bytes},
          {"id", token},
          {"logprob", finite_logprob(logprob)},
          {"bytes", std::vector<std::uint8_t>(bytes.begin(), bytes.end())}};
}

// The keys in seconds are Outrider's own, and the others llama.cpp's.
Json timings(const Outcome& outcome) {
  const Summary& summary = outcome.summary;
  Json timings = {{"queue_seconds", summary.queue_seconds},
                  {"prompt_seconds", summary.prompt_seconds},
                  {"decode_seconds", summary.decode_seconds},
                  {"cache_n", summary.cached_tokens}};
  const auto add_phase = [&](const std::string& name, int tokens, int timed_tokens, double seconds) {
    const bool timed = timed_tokens > 0 && seconds > 0;
    timings[name + "_n"] = tokens;
    timings[name + "_ms"] = 1000 * seconds;
    timings[name + "_per_token_ms"] = timed ? 1000 * seconds / timed_tokens : 0;
    timings[name + "_per_second"] = timed ? timed_tokens / seconds : 0;
  };
  const int prefilled = summary.prompt_tokens - summary.cached_tokens;
  add_phase("prompt", prefilled, prefilled, summary.prompt_seconds);
  // A choice's first token comes from prefill, and takes none of the decoding time.
  add_phase("predicted", outcome.output_tokens, summary.generated_tokens - outcome.choices, summary.decode_seconds);
  timings["draft_n"] = summary.speculation.total.drafted;
  timings["draft_n_accepted"] = summary.speculation.total.accepted;
  return timings;
}

}  // namespace

Json string_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string data_event(const Json& data) { return "data: " + dump(data) + "\n\n"; }

std::string typed_event(const Json& data) {
  return "event: " + data.at("type").get<std::string>() + "\n" + data_event(data);
}

std::string unique_id(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

std::int64_t unix_seconds() { return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now()); }

std::string custom_input(const std::string& arguments) {
  const jinja::Value parsed = jinja::try_parse_json(arguments);
  if (!parsed.is(jinja::Value::Type::Dict)) return arguments;
  if (!parsed.truthy()) return "";
  // The model may have called the one parameter something else.
  const jinja::Value input = parsed.has_key("input") ? parsed.member("input") : parsed.as_dict().front().second;
  return input.is(jinja::Value::Type::String) ? input.as_string() : jinja::to_json(input);
}

std::vector<JoinedEvent> join_pieces(std::span<const ReplyEvent> events) {
  std::vector<JoinedEvent> joined;
  while (!events.empty()) {
    ReplyEvent whole = events.front();
    std::size_t count = 1;
    for (; count < events.size() && events[count].kind == whole.kind; ++count) {
      whole.text += events[count].text;
      whole.tokens.insert(whole.tokens.end(), events[count].tokens.begin(), events[count].tokens.end());
    }
    joined.push_back({std::move(whole), events.first(count)});
    events = events.subspan(count);
  }
  return joined;
}

void add_diagnostics(Json& reply, const Outcome& outcome) {
  const Summary& summary = outcome.summary;
  const SpeculationReport& report = summary.speculation;
  Json speculation = {{"rounds", report.rounds},           {"drafted", report.total.drafted},
                      {"accepted", report.total.accepted}, {"undraftable", report.undraftable},
                      {"by_position", Json::array()},      {"by_drafter", Json::object()}};
  for (const DraftCounts& counts : report.by_position) speculation["by_position"].push_back(counts_json(counts));
  for (const auto& [drafter, counts] : report.by_drafter) speculation["by_drafter"][drafter] = counts_json(counts);
  if (!report.reason.empty()) speculation["reason"] = report.reason;
  reply["speculation"] = std::move(speculation);
  reply["timings"] = timings(outcome);
  reply["seed"] = outcome.seed;
  if (!outcome.warnings.empty()) reply["warnings"] = outcome.warnings;
}

Json llama_settings(const Sampling& sampling, std::optional<int> max_tokens) {
  return {{"n_predict", max_tokens.value_or(-1)},
          {"max_tokens", max_tokens.value_or(-1)},
          {"temperature", sampling.temperature},
          {"top_k", sampling.top_k},
          {"top_p", sampling.top_p},
          {"min_p", sampling.min_p},
          {"repeat_last_n", -1},
          {"repeat_penalty", sampling.repetition_penalty},
          {"presence_penalty", sampling.presence_penalty},
          {"frequency_penalty", sampling.frequency_penalty},
          {"samplers", Json::array({"penalties", "temperature", "top_k", "top_p", "min_p"})}};
}

const char* openai_finish_reason(ReplyEnd end) {
  if (end == ReplyEnd::ToolCalls) return "tool_calls";
  return end == ReplyEnd::Length ? "length" : "stop";
}

double finite_logprob(float logprob) { return std::max(-9999.0F, logprob); }

void append_logprobs(Json& entries, std::span<const GeneratedToken> tokens, const Tokenizer& tokenizer) {
  for (const GeneratedToken& token : tokens) {
    Json entry = logprob_entry(token.token, token.logprob, tokenizer);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : token.alternatives) {
      top.push_back(logprob_entry(other.token, other.logprob, tokenizer));
    }
    entries.push_back(std::move(entry));
  }
}

ApiError openai_overflow(int prompt_tokens, int context_tokens) {
  return {400,
          fmt::format("This model's maximum context length is {} tokens. However, the prompt has {} tokens, which "
                      "leaves no room for a reply.",
                      context_tokens, prompt_tokens),
          "context_length_exceeded"};
}

ApiError estimated_overflow(const Dialect& dialect, const FarTooLong& overflow, int context_tokens) {
  const ApiError error = dialect.overflow(overflow.estimated_tokens, context_tokens);
  return {error.status, fmt::format("{} (the count is an estimate)", error.what()), error.code};
}

std::string openai_error_body(const ApiError& error) {
  const char* type = error.status >= 500   ? "server_error"
                     : error.status == 429 ? "rate_limit_error"
                                           : "invalid_request_error";
  return dump({{"error",
                {{"message", error.what()},
                 {"type", type},
                 {"param", string_or_null(error.param)},
                 {"code", string_or_null(error.code)}}}});
}

}  // namespace outrider
