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

Json openai_usage(const Outcome& outcome) {
  return {{"prompt_tokens", outcome.summary.prompt_tokens},
          {"completion_tokens", outcome.output_tokens},
          {"total_tokens", outcome.summary.prompt_tokens + outcome.output_tokens},
          {"prompt_tokens_details", {{"cached_tokens", outcome.summary.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", outcome.reasoning_tokens}}}};
}

Json string_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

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
  reply["timings"] = {{"queue_seconds", summary.queue_seconds},
                      {"prompt_seconds", summary.prompt_seconds},
                      {"decode_seconds", summary.decode_seconds}};
  reply["seed"] = outcome.seed;
  if (!outcome.warnings.empty()) reply["warnings"] = outcome.warnings;
}

Json with_openai_totals(Json reply, const Outcome& outcome) {
  add_diagnostics(reply, outcome);
  reply["usage"] = openai_usage(outcome);
  return reply;
}

std::string openai_last_events(Json last_chunk, const Outcome& outcome, Json usage_chunk) {
  constexpr const char* kDone = "data: [DONE]\n\n";
  if (usage_chunk.is_null()) return data_event(with_openai_totals(std::move(last_chunk), outcome)) + kDone;
  add_diagnostics(last_chunk, outcome);
  usage_chunk["usage"] = openai_usage(outcome);
  return data_event(last_chunk) + data_event(usage_chunk) + kDone;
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
