#include "chat/chat_format.h"

#include <fmt/format.h>

#include <optional>
#include <stdexcept>

#include "chat/grammar/reply_rules.h"
#include "chat/prompt/branch_points.h"
#include "chat/prompt/prompt_writer.h"
#include "chat/prompt/thinking.h"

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

ChatFormat open_format(const Checkpoint& checkpoint) {
  const Tokenizer tokenizer = read_tokenizer(checkpoint);
  return {tokenizer, read_chat_settings(checkpoint, tokenizer)};
}

}  // namespace

struct ChatFormat::Parts {
  Tokenizer tokenizer;
  ChatSettings settings;
  std::optional<PromptWriter> writer;
  std::unique_ptr<const GrammarCompiler> compiler;
};

ChatFormat::ChatFormat(const Checkpoint& checkpoint) : ChatFormat(open_format(checkpoint)) {}

ChatFormat::ChatFormat(const Tokenizer& tokenizer, const ChatSettings& settings)
    : parts_(std::make_shared<const Parts>(Parts{.tokenizer = tokenizer,
                                                 .settings = settings,
                                                 .writer = make_writer(tokenizer, settings),
                                                 .compiler = std::make_unique<GrammarCompiler>(tokenizer)})) {}

PreparedRequest ChatFormat::prepare(const Conversation& conversation, const std::stop_token& cancelled) const {
  Prompt prompt = write_prompt(parts_->writer, conversation);
  if (cancelled.stop_requested()) throw std::runtime_error("the request was cancelled");
  const bool may_call = conversation.tool_choice.mode != ToolChoice::Mode::None;
  ReplyParser parser(tokenizer(), {.starts_in_reasoning = prompt.in_reasoning,
                                   .tools = may_call ? conversation.tools : std::vector<Tool>(),
                                   .parallel_calls = conversation.tool_choice.parallel,
                                   .stop = conversation.stop,
                                   .stop_tokens = settings().stop_tokens});
  ReplyRules rules = make_reply_rules(conversation, *parts_->compiler, prompt.notes);
  rules.starts_in_reasoning = prompt.in_reasoning;
  rules.thinking_budget = thinking_budget(conversation);
  rules.stop_tokens = settings().stop_tokens;
  Request request{.sampling = settings().sampling,
                  .max_tokens = conversation.max_tokens,
                  .stop_tokens = settings().stop_tokens,
                  .constraint = make_constraint(tokenizer(), std::move(rules)),
                  .branch_points = find_branch_points(tokenizer(), prompt.tokens)};
  request.prompt = std::move(prompt.tokens);
  return {.request = std::move(request), .parser = std::move(parser), .notes = std::move(prompt.notes)};
}

PreparedRequest ChatFormat::prepare_completion(std::vector<TokenId> prompt,
                                               const std::vector<std::string>& stop) const {
  return {
      .request = {.prompt = std::move(prompt), .sampling = settings().sampling, .stop_tokens = settings().stop_tokens},
      .parser = ReplyParser(tokenizer(), {.raw = true, .stop = stop, .stop_tokens = settings().stop_tokens})};
}

std::vector<TokenId> ChatFormat::prompt_tokens(const Conversation& conversation) const {
  return write_prompt(parts_->writer, conversation).tokens;
}

const Tokenizer& ChatFormat::tokenizer() const { return parts_->tokenizer; }
const ChatSettings& ChatFormat::settings() const { return parts_->settings; }

}  // namespace outrider
