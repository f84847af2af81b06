#include "chat/chat_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "chat/grammar/reply_rules.h"
#include "chat/prompt/branch_points.h"
#include "chat/prompt/prompt_writer.h"
#include "chat/prompt/thinking.h"
#include "chat/token_rules.h"

namespace outrider {
namespace {

std::optional<PromptWriter> make_writer(const Tokenizer& tokenizer, const ChatSettings& settings) {
  if (settings.chat_template.empty()) return std::nullopt;
  try {
    return PromptWriter(tokenizer, settings.chat_template,
                        {{"bos_token", jinja::Value::string(settings.bos_token)},
                         {"eos_token", jinja::Value::string(settings.eos_token)}});
  } catch (const jinja::Error& error) {
    throw std::runtime_error(fmt::format("the model's chat template cannot be used: {}", error.what()));
  }
}

Prompt write_prompt(const std::optional<PromptWriter>& writer, const Conversation& conversation) {
  if (!writer) throw std::invalid_argument("this model has no chat template, so it can only complete text");
  return writer->write(conversation);
}

template <typename T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A request's limits on its reply, with the model's own where it is silent.
struct ReplyLimits {
  std::optional<int> max_tokens;
  std::vector<std::string> stop;
  TokenRules rules;
  std::vector<std::string> notes;
};

ReplyLimits reply_limits(const Conversation& asked, const GenerationConfig& own, std::size_t prompt_size) {
  const auto prompt_tokens = static_cast<int>(prompt_size);
  ReplyLimits limits{.max_tokens = asked.max_tokens ? asked.max_tokens : own.max_tokens,
                     .stop = asked.stop.empty() ? own.stop : asked.stop,
                     .rules = asked.token_rules,
                     .notes = own.notes};
  if (!limits.max_tokens && own.max_length) {
    if (prompt_tokens < *own.max_length) {
      limits.max_tokens = *own.max_length - prompt_tokens;
    } else {
      limits.notes.emplace_back("the model's own setting max_length is not applied, since the prompt is past it");
    }
  }
  if (limits.max_tokens == kNoCap) limits.max_tokens.reset();
  TokenRules& rules = limits.rules;
  if (!rules.min_tokens) rules.min_tokens = own.token_rules.min_tokens.value_or(own.min_length - prompt_tokens);
  if (!rules.no_repeat_ngram) rules.no_repeat_ngram = own.token_rules.no_repeat_ngram;
  rules.banned_first = joined(std::move(rules.banned_first), own.token_rules.banned_first);
  rules.banned = joined(std::move(rules.banned), own.token_rules.banned);
  return limits;
}

ChatFormat open_format(const Checkpoint& checkpoint) {
  const Tokenizer tokenizer = read_tokenizer(checkpoint);
  return {tokenizer, read_chat_settings(checkpoint, tokenizer)};
}

}  // namespace

struct ChatFormat::Parts {
  Tokenizer tokenizer;
  ChatSettings settings;
  std::optional<PromptWriter> writer;
  std::unique_ptr<const ConstraintMaker> constraints;
};

ChatFormat::ChatFormat(const Checkpoint& checkpoint) : ChatFormat(open_format(checkpoint)) {}

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const ChatSettings& settings)
    : parts_(std::make_shared<const Parts>(Parts{.tokenizer = tokenizer,
                                                 .settings = settings,
                                                 .writer = make_writer(tokenizer, settings),
                                                 .constraints = std::make_unique<ConstraintMaker>(tokenizer)})) {}

PreparedRequest ChatFormat::prepare(const Conversation& conversation, const std::stop_token& cancelled) const {
  return prepare_choices(conversation, cancelled)();
}

PreparedRequest ChatFormat::prepare_completion(std::vector<TokenId> prompt, const Conversation& limits) const {
  return prepare_completions(limits, {})(std::move(prompt));
}

std::function<PreparedRequest()> ChatFormat::prepare_choices(const Conversation& conversation,
                                                             const std::stop_token& cancelled) const {
  Prompt prompt = write_prompt(parts_->writer, conversation);
  if (cancelled.stop_requested()) throw std::runtime_error("the request was cancelled");
  const ReplyLimits limits = reply_limits(conversation, settings().generation, prompt.tokens.size());
  const bool may_call = conversation.tool_choice.mode != ToolChoice::Mode::None;
  // The engine refuses a prompt that is too long, and a grammar for it would only hold up the refusal.
  const bool is_too_long = std::ssize(prompt.tokens) >= conversation.context_tokens.value_or(kNoCap);
  ReplyRules rules =
      is_too_long ? ReplyRules() : make_reply_rules(conversation, prompt.json_calls, cancelled, prompt.notes);
  ReplyParser::Options parsing{.starts_in_reasoning = prompt.in_reasoning,
                               .exact_answer = rules.holds_answer(),
                               .tools = may_call ? conversation.tools : std::vector<Tool>(),
                               .grammar = rules.call,
                               .parallel_calls = conversation.tool_choice.parallel,
                               .stop = limits.stop,
                               .stop_tokens = joined(limits.rules.stop_tokens, settings().stop_tokens)};
  rules.starts_in_reasoning = prompt.in_reasoning;
  rules.thinking_budget = thinking_budget(conversation.thinking.budget, limits.max_tokens);
  rules.stop_tokens = settings().stop_tokens;
  Request request{.sampling = settings().sampling,
                  .max_tokens = limits.max_tokens,
                  .stop_tokens = settings().stop_tokens,
                  .branch_points = find_branch_points(tokenizer(), prompt.tokens)};
  request.prompt = std::move(prompt.tokens);
  request.images = std::move(prompt.images);
  return [parts = parts_, request = std::move(request), rules = std::move(rules), token_rules = limits.rules,
          parsing = std::move(parsing), notes = joined(prompt.notes, limits.notes)] {
    PreparedRequest prepared{.request = request, .parser = {parts->tokenizer, parsing}, .notes = notes};
    prepared.request.constraint = parts->constraints->make(rules);
    add_token_rules(prepared.request, token_rules, parts->tokenizer.size());
    return prepared;
  };
}

std::function<PreparedRequest(std::vector<TokenId>)> ChatFormat::prepare_completions(
    const Conversation& limits, const std::stop_token& cancelled) const {
  ReplyRules form{.stop_tokens = settings().stop_tokens};
  std::vector<std::string> form_notes;
  add_answer_rules(limits.response_format, cancelled, form, form_notes);
  return [parts = parts_, limits, form, form_notes](std::vector<TokenId> prompt) {
    const ChatSettings& settings = parts->settings;
    const auto [max_tokens, stop, rules, notes] = reply_limits(limits, settings.generation, prompt.size());
    Request request{.prompt = std::move(prompt),
                    .sampling = settings.sampling,
                    .max_tokens = max_tokens,
                    .stop_tokens = settings.stop_tokens,
                    .constraint = parts->constraints->make(form)};
    add_token_rules(request, rules, parts->tokenizer.size());
    ReplyParser parser(parts->tokenizer, {.raw = true, .stop = stop, .stop_tokens = request.stop_tokens});
    return PreparedRequest{
        .request = std::move(request), .parser = std::move(parser), .notes = joined(form_notes, notes)};
  };
}

std::vector<TokenId> ChatFormat::prompt_tokens(const Conversation& conversation) const {
  return write_prompt(parts_->writer, conversation).tokens;
}

const Tokenizer& ChatFormat::tokenizer() const { return parts_->tokenizer; }
const ChatSettings& ChatFormat::settings() const { return parts_->settings; }

}  // namespace outrider
