#include "cli/check/replies.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <deque>
#include <stdexcept>
#include <utility>

#include "cli/table.h"
#include "engine/updates.h"

namespace outrider::cli {
namespace {

constexpr std::string_view kNotJudged = "; not judged in so small or coarse a model";

struct Answer {
  std::vector<GeneratedToken> tokens;
  Summary summary;
};

std::vector<Answer> answer_together(Engine& engine, const std::vector<Request>& requests) {
  std::deque<Updates> running;
  for (const Request& request : requests) running.emplace_back(engine, request);
  std::vector<Answer> answers;
  for (Updates& updates : running) {
    Answer& answer = answers.emplace_back();
    for (const TimedUpdate& timed : updates.take_all()) {
      answer.tokens.insert(answer.tokens.end(), timed.update.tokens.begin(), timed.update.tokens.end());
      if (timed.update.summary) answer.summary = *timed.update.summary;
    }
    if (answer.summary.reason == FinishReason::Failed) throw std::runtime_error(answer.summary.error);
  }
  return answers;
}

// Greedy and without thinking. A model without a chat template continues a question and answer in plain text.
PreparedRequest prepare(const ChatFormat& chat, const std::string& question, int max_tokens,
                        Conversation conversation = {}) {
  conversation.messages = {{.content = question}};
  conversation.thinking.enabled = false;
  PreparedRequest prepared =
      chat.settings().chat_template.empty() && conversation.tools.empty()
          ? chat.prepare_completion(chat.tokenizer().encode_plain("Question: " + question + "\nAnswer:"), {})
          : chat.prepare(conversation);
  prepared.request.sampling = {.temperature = 0};
  prepared.request.max_tokens = max_tokens;
  return prepared;
}

std::string text_of(const Tokenizer& tokenizer, const Answer& answer) {
  std::vector<TokenId> tokens(answer.tokens.size());
  std::ranges::transform(answer.tokens, tokens.begin(), &GeneratedToken::token);
  return tokenizer.decode(tokens);
}

bool mentions(std::string_view text, std::string_view word) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return !std::ranges::search(text, word, {}, lower, lower).empty();
}

// Gives the calls as name(arguments), or else what the model wrote.
std::pair<bool, std::string> try_call(const Subject& subject, Engine& engine, ToolChoice::Mode mode) {
  const Tool weather{.name = "get_weather",
                     .description = "Get the weather in a city.",
                     .parameters = R"({"type":"object","properties":{"city":{"type":"string"}},"required":["city"]})"};
  PreparedRequest prepared =
      prepare(subject.chat, "What is the weather in Paris?", 64, {.tools = {weather}, .tool_choice = {.mode = mode}});
  const Answer answer = answer_together(engine, {prepared.request}).front();
  std::vector<ReplyEvent> events = prepared.parser.push(answer.tokens);
  std::ranges::move(prepared.parser.finish(answer.summary.reason), std::back_inserter(events));
  std::string call;
  for (const ReplyEvent& event : events) {
    if (event.kind == ReplyEvent::Kind::CallStart) call = event.text + "(";
    if (event.kind == ReplyEvent::Kind::CallArguments) call += event.text;
    if (event.kind == ReplyEvent::Kind::CallEnd) {
      return {call.starts_with(weather.name) && mentions(call, "Paris"), call + ")"};
    }
  }
  return {false, fmt::format("no call, but \"{}\"", text_of(subject.chat.tokenizer(), answer))};
}

// One reply is written afresh and greedily. The other is sampled, and is mostly a copy, which lookup needs.
std::vector<Request> drafting_requests(const ChatFormat& chat) {
  constexpr int kTokens = 96;
  const std::size_t begin = kCode.find("def read_lines");
  const std::string_view function = kCode.substr(begin, kCode.find("\n\n", begin) - begin);
  std::vector<Request> requests{
      prepare(chat, "Write a Python function merge_sorted. Merge two sorted lists into one sorted list.", kTokens)
          .request,
      prepare(chat, fmt::format("Rename path to name in this code:\n\n```python\n{}\n```", function), kTokens).request};
  requests.back().sampling = {.temperature = 0.7F, .top_k = 20, .top_p = 0.95F, .seed = 1};
  for (Request& request : requests) {
    request.top_logprobs = 0;
    request.speculation = SpeculationMode::Always;
  }
  return requests;
}

bool is_same(const Answer& a, const Answer& b) {
  return std::ranges::equal(a.tokens, b.tokens, [](const GeneratedToken& x, const GeneratedToken& y) {
    return x.token == y.token && x.logprob == y.logprob;
  });
}

// A drafter is measured against its own target, so this does not depend on how good the model is. One that was trained
// for the model has well over half of its first drafts accepted, and one that was not next to none.
void judge_acceptance(const std::string& drafter, const std::vector<Answer>& answers, Findings& findings) {
  constexpr double kLeastShare = 0.3;
  constexpr int kLeastDrafts = 16;
  DraftCounts first;
  DraftCounts all;
  for (const Answer& answer : answers) {
    const SpeculationReport& report = answer.summary.speculation;
    if (report.by_position.empty()) continue;
    first = {first.drafted + report.by_position[0].drafted, first.accepted + report.by_position[0].accepted};
    all = {all.drafted + report.total.drafted, all.accepted + report.total.accepted};
  }
  const std::string subject = drafter + " drafts";
  const double share =
      static_cast<double>(first.accepted) / static_cast<double>(std::max<std::int64_t>(first.drafted, 1));
  const std::string text = fmt::format("{} of {} first drafts accepted ({}), and {} of all {}", first.accepted,
                                       first.drafted, percent(share), all.accepted, all.drafted);
  if (drafter == "lookup") return Findings::tell(subject, text);
  if (first.drafted < kLeastDrafts) return Findings::tell(subject, text + "; too few to judge");
  const bool fits = share >= kLeastShare;
  findings.judge(subject, fits, fits ? text : text + "; these weights do not predict this model");
}

}  // namespace

void examine_known_answers(const Subject& subject, Engine& engine, Findings& findings) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kQuestions{{
      {"What is the capital of France?", "Paris"},
      {"Which day comes after Monday?", "Tuesday"},
      {"What is the opposite of hot?", "cold"},
      {"What is the largest planet in the solar system?", "Jupiter"},
      {"Who wrote Romeo and Juliet?", "Shakespeare"},
      {"My cat is called Biscuit. What is my cat called?", "Biscuit"},
  }};
  std::vector<Request> requests;
  requests.reserve(kQuestions.size());
  for (const auto& [question, expected] : kQuestions) {
    requests.push_back(prepare(subject.chat, std::string(question), 24).request);
  }
  const std::vector<Answer> answers = answer_together(engine, requests);
  std::size_t right = 0;
  std::string first_miss;
  for (std::size_t i = 0; i < answers.size(); ++i) {
    const std::string reply = text_of(subject.chat.tokenizer(), answers[i]);
    if (mentions(reply, kQuestions[i].second)) {
      ++right;
    } else if (first_miss.empty()) {
      first_miss = fmt::format(R"(; "{}" gets "{}")", kQuestions[i].first, reply);
    }
  }
  const std::string text = fmt::format("{} of {} right", right, answers.size());
  const bool knows = 2 * right >= answers.size();
  if (!knows && !subject.must_be_capable()) return Findings::tell("known answers", text + std::string(kNotJudged));
  findings.judge("known answers", knows, text + first_miss);
}

void examine_tool_call(const Subject& subject, Engine& engine, Findings& findings) {
  std::pair<bool, std::string> call;
  try {
    call = try_call(subject, engine, ToolChoice::Mode::Auto);
  } catch (const std::invalid_argument& no_tools) {
    return Findings::tell("tool call", fmt::format("skipped: {}", no_tools.what()));
  }
  // Whether to use a tool is the model's own choice, and some fine-tunes never do.
  if (!call.first) {
    call = try_call(subject, engine, ToolChoice::Mode::Required);
    call.second += ", when a call is required";
  }
  if (!call.first && !subject.must_be_capable())
    return Findings::tell("tool call", call.second + std::string(kNotJudged));
  findings.judge("tool call", call.first, call.second);
}

void examine_drafts(const Subject& subject, Engine& engine, Findings& findings) {
  constexpr int kDepth = 3;
  const std::vector<Request> requests = drafting_requests(subject.chat);
  engine.set_speculation({.drafters = DrafterChoice::Off});
  const std::vector<Answer> plain = answer_together(engine, requests);
  std::vector<std::string> changed;
  const auto run = [&](const std::string& name, const SpeculationOptions& options) {
    engine.set_speculation(options);
    std::vector<Answer> answers = answer_together(engine, requests);
    if (!std::ranges::equal(plain, answers, is_same)) changed.push_back(name);
    return answers;
  };
  for (const std::string& name : engine.drafters()) {
    const DrafterChoice choice =
        name == "mtp" ? DrafterChoice::Mtp : (name == "lookup" ? DrafterChoice::Lookup : DrafterChoice::Draft);
    judge_acceptance(name, run(name, {.drafters = choice, .draft_tokens = kDepth}), findings);
  }
  run("auto", {});
  findings.judge("same text", changed.empty(),
                 changed.empty()
                     ? fmt::format("no drafter changes a token or a log-probability, of {} greedy and {} sampled",
                                   plain.front().tokens.size(), plain.back().tokens.size())
                     : fmt::format("the reply differs with {}; this is a bug in Outrider", fmt::join(changed, ", ")));
}

}  // namespace outrider::cli
