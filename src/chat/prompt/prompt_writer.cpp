#include "chat/prompt/prompt_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/strings.h"
#include "chat/prompt/arguments.h"
#include "chat/prompt/images.h"
#include "chat/prompt/prompt_tokens.h"
#include "chat/prompt/repair.h"
#include "chat/prompt/thinking.h"
#include "text/utf8.h"

namespace outrider {
namespace {

using jinja::Text;
using jinja::Value;

// Qwen's templates refuse two shapes, so they are shown stand-ins, which are put right in the rendered text. Each has a
// byte that UTF-8 never uses, so no message can imitate it.
// A late system message poses as a tool's result, which does not count as a new question.
constexpr std::string_view kLateSystemOpen = "<tool_response>\xFE";
constexpr std::string_view kLateSystemClose = "\xFD</tool_response>";
// A history without a question is given one.
constexpr std::string_view kNoQuestion = "\xFC";

Text without_stand_ins(Text text) {
  const auto replace = [&](std::string_view old, const char* with) {
    if (jinja::find(text.str(), old) != std::string_view::npos) text = text.replace(old, Text::own(with));
  };
  replace(fmt::format("user\n{}", kLateSystemOpen), "system\n");
  replace(fmt::format("<|im_start|>user\n{}<|im_end|>\n", kNoQuestion), "");
  for (const std::string_view rest : {kLateSystemOpen, kLateSystemClose, kNoQuestion}) replace(rest, "");
  return text;
}

Text own_text(std::string_view text) { return Text::own(std::string(text)); }
Text given_text(std::string_view text) { return Text(to_valid_utf8(text)); }

Value role_value(Role role) {
  constexpr std::array kNames{"system", "user", "assistant", "tool"};
  return Value::text(own_text(kNames[static_cast<std::size_t>(role)]));
}

// Qwen's templates take a user's message that is wrapped in these tags for a tool's result.
bool is_question(const Message& message) {
  const std::string_view text = jinja::strip(message.content);
  return message.role == Role::User && !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
}

Value function_value(jinja::Entries function) {
  return Value::dict({{"type", Value::string("function")}, {"function", Value::dict(std::move(function))}});
}

Value parse_object(std::string_view json, std::string_view field) {
  try {
    Value value = jinja::parse_json(json);
    if (!value.is(Value::Type::Dict)) throw jinja::Error("not a JSON object");
    return value;
  } catch (const jinja::Error& error) {
    throw std::invalid_argument(fmt::format("{}: {}", field, error.what()));
  }
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

void check_name(const Tool& tool) {
  if (tool.name.empty() || tool.name.size() > 256 ||
      std::ranges::any_of(tool.name, [](unsigned char c) { return c < ' ' || c == '<' || c == '>'; })) {
    throw std::invalid_argument("tools: a name must have 1 to 256 bytes, without angle brackets or control characters");
  }
}

Value tool_value(const Tool& tool) {
  jinja::Entries function{{"name", Value::text(given_text(tool.name))}};
  if (!tool.description.empty()) function.emplace_back("description", Value::text(given_text(tool.description)));
  if (!tool.parameters.empty()) {
    function.emplace_back("parameters", parse_object(tool.parameters, fmt::format("the schema of tool {}", tool.name)));
  }
  return function_value(std::move(function));
}

// Looks at what every template shows, which leaves out reasoning, before any time goes into rendering it.
void check_size(const Tokenizer& tokenizer, const std::vector<Message>& messages, const std::vector<Tool>& tools,
                int context_tokens) {
  constexpr std::size_t kQuickParts = 10'000;
  constexpr std::size_t kLeastTokensPerPart = 5;  // for the markup around it
  std::vector<std::string_view> texts;
  std::size_t parts = messages.size() + tools.size();
  for (const Tool& tool : tools) texts.insert(texts.end(), {tool.name, tool.description, tool.parameters});
  for (const Message& message : messages) {
    texts.emplace_back(message.content);
    parts += message.tool_calls.size();
    for (const ToolCall& call : message.tool_calls) texts.insert(texts.end(), {call.name, call.arguments});
  }
  refuse_far_too_long(tokenizer, texts, context_tokens);
  if (parts > kQuickParts && std::cmp_greater(parts * kLeastTokensPerPart, context_tokens)) {
    throw FarTooLong(parts * kLeastTokensPerPart, context_tokens);
  }
}

// Takes out a last assistant message that is to be continued.
Message take_unfinished_turn(std::vector<Message>& messages, const Conversation& conversation) {
  if (!conversation.continue_last || messages.empty()) return {};
  if (messages.back().role != Role::Assistant || !messages.back().tool_calls.empty()) return {};
  const bool blank = jinja::strip(messages.back().content).empty();
  // A reply that must be valid JSON as a whole starts afresh.
  if (!blank && conversation.response_format.kind != ResponseFormat::Kind::Text) return {};
  Message last = std::move(messages.back());
  messages.pop_back();
  if (blank) last.content.clear();
  return last;
}

// Where the text ends with this, but for whitespace, and it is the template's own: the length up to its end.
std::optional<std::size_t> find_own_ending(const Text& text, std::string_view ending) {
  const std::string_view stripped = jinja::strip_right(text.str());
  if (!stripped.ends_with(ending) || !text.slice(stripped.substr(stripped.size() - ending.size())).is_own()) return {};
  return stripped.size();
}

// Puts what the assistant has said so far after the template's opening of its turn. Gives whether it is still
// reasoning.
bool continue_turn(Text& text, const Message& turn) {
  constexpr std::string_view kClose = "\n</think>";
  const bool thinks = find_own_ending(text, "<think>").has_value();
  const std::string_view reasoning = jinja::strip(turn.reasoning);
  bool open = thinks;
  if (const auto end = find_own_ending(text, "<think>\n\n</think>"); end && !reasoning.empty()) {
    text = text.slice(std::string_view(text.str()).substr(0, *end - kClose.size()));
    open = true;
  }
  if (open) text.append(given_text(reasoning));
  if (thinks && turn.content.empty()) return true;
  if (open) text.append(own_text(kClose)).append(own_text("\n\n"));
  text.append(given_text(turn.content));
  return false;
}

}  // namespace

PromptWriter::PromptWriter(const Tokenizer& tokenizer, std::string_view source, jinja::Variables variables)
    : tokenizer_(tokenizer), template_(source), variables_(std::move(variables)) {
  for (auto& variable : variables_) variable.second = variable.second.as_own();
  const Message question{.content = "Hello"};
  const auto attempt = [&](const std::vector<Message>& messages, jinja::Variables extra = {}) {
    try {
      return render(messages, {}, std::move(extra)).str();
    } catch (const jinja::Error&) {
      return std::string();
    }
  };
  const Value on = Value::boolean(true);
  knows_thinking_ = contains(render({question}, {}, {{"enable_thinking", on}}).str(), "<think>");
  const std::string late = attempt({question, {.role = Role::System, .content = "probe"}, question});
  knows_late_system_ = contains(late.substr(std::min(late.find(question.content), late.size())), "probe");
  const Message call{.role = Role::Assistant, .tool_calls = {{.name = "probe", .arguments = R"({"key": "value"})"}}};
  const std::string called = attempt({question, call});
  json_calls_ = contains(called, R"({"name": "probe", "arguments": {"key": "value"}})");
  knows_tools_ = tokenizer.find_added("<tool_call>") && tokenizer.find_added("</tool_call>") &&
                 (json_calls_ || contains(called, "<function=probe>\n<parameter=key>\nvalue\n</parameter>"));
  for (const std::string_view effort : kEfforts) {
    const Value level = Value::string(std::string(effort));
    if (!attempt({question}, {{"enable_thinking", on}, {"reasoning_effort", level}}).empty())
      efforts_.push_back(effort);
  }
}

Value PromptWriter::message_value(const Message& message, bool first) const {
  if (message.role == Role::System && !first && !knows_late_system_) {
    Text text = own_text(kLateSystemOpen);
    text.append(given_text(jinja::strip(message.content))).append(own_text(kLateSystemClose));
    return Value::dict({{"role", role_value(Role::User)}, {"content", Value::text(std::move(text))}});
  }
  jinja::Entries entries{{"role", role_value(message.role)}, {"content", content_value(message.content)}};
  if (message.role == Role::Assistant) {
    entries.emplace_back("reasoning_content", Value::text(given_text(message.reasoning)));
  }
  jinja::List calls;
  for (const ToolCall& call : message.tool_calls) {
    const std::string json = to_valid_utf8(call.arguments);
    // Between tags each value is text, but in JSON it keeps its type.
    Value arguments = json_calls_ ? jinja::try_parse_json(json) : Value();
    if (!arguments.is(Value::Type::Dict)) arguments = template_arguments(json);
    calls.push_back(
        function_value({{"name", Value::text(given_text(call.name))}, {"arguments", std::move(arguments)}}));
  }
  if (!calls.empty()) entries.emplace_back("tool_calls", Value::list(std::move(calls)));
  return Value::dict(std::move(entries));
}

Text PromptWriter::render(const std::vector<Message>& messages, const std::vector<Tool>& tools,
                          jinja::Variables variables, bool add_generation_prompt) const {
  jinja::List turns;
  for (const Message& message : messages) turns.push_back(message_value(message, turns.empty()));
  const int opening = !messages.empty() && messages[0].role == Role::System ? 1 : 0;
  if (std::ranges::none_of(messages, is_question) || messages[opening].role == Role::Tool) {
    turns.insert(turns.begin() + opening,
                 Value::dict({{"role", role_value(Role::User)}, {"content", Value::string(std::string(kNoQuestion))}}));
  }
  jinja::List offered;
  for (const Tool& tool : tools) offered.push_back(tool_value(tool));

  jinja::Variables own = variables_;
  own["messages"] = Value::list(std::move(turns));
  own["tools"] = offered.empty() ? Value::none() : Value::list(std::move(offered));
  own["add_generation_prompt"] = Value::boolean(add_generation_prompt);
  own.merge(variables);
  if (!variables.empty()) {
    throw std::invalid_argument(fmt::format("chat_template_kwargs cannot set {}", variables.begin()->first));
  }
  own.emplace("documents", Value::none());
  return without_stand_ins(template_.render(std::move(own)));
}

Prompt PromptWriter::write(const Conversation& conversation) const {
  if (conversation.messages.empty()) throw std::invalid_argument("messages must not be empty");
  Prompt prompt{.json_calls = json_calls_};
  const Value kwargs = conversation.template_kwargs.empty()
                           ? Value::dict({})
                           : parse_object(conversation.template_kwargs, "chat_template_kwargs");
  jinja::Variables variables(kwargs.as_dict().begin(), kwargs.as_dict().end());
  const Thinking thinking = resolve_thinking(conversation.thinking, kwargs, efforts_);
  variables["enable_thinking"] = thinking.enabled ? Value::boolean(*thinking.enabled) : Value();
  variables["reasoning_effort"] = thinking.effort.empty() ? Value() : Value::string(thinking.effort);
  if (const auto preserve = conversation.thinking.preserve)
    variables.emplace("preserve_thinking", Value::boolean(*preserve));
  if (thinking.enabled == true && !knows_thinking_) prompt.notes.emplace_back("this model does not think");

  std::vector<Message> messages = repair_history(conversation.messages);
  const std::vector<Tool>& tools = conversation.listed_tools ? *conversation.listed_tools : conversation.tools;
  std::ranges::for_each(conversation.tools, check_name);
  if (conversation.context_tokens) check_size(tokenizer_, messages, tools, *conversation.context_tokens);
  const Message unfinished = take_unfinished_turn(messages, conversation);
  check_image_roles(conversation, messages);
  if (!knows_tools_) {
    if (!conversation.tools.empty() && conversation.tool_choice.mode != ToolChoice::Mode::None) {
      throw std::invalid_argument("tools: this model's chat template has no tool calls in either of Qwen's formats");
    }
    messages = spell_out_calls(std::move(messages));
  }

  Text text;
  try {
    text = render(messages, tools, std::move(variables), conversation.add_generation_prompt);
  } catch (const jinja::Error& error) {
    const std::string_view problem = error.what();
    throw std::invalid_argument(fmt::format("the chat template failed: {}", to_valid_utf8(problem.substr(0, 300))));
  }
  prompt.in_reasoning = continue_turn(text, unfinished);
  if (thinking.enabled == false && prompt.in_reasoning) prompt.notes.emplace_back("this model always thinks");
  if (conversation.context_tokens) {
    refuse_far_too_long(tokenizer_, std::array<std::string_view, 1>{text.str()}, *conversation.context_tokens);
  }
  prompt.tokens = encode_prompt(tokenizer_, text);
  prompt.images = expand_images(tokenizer_, conversation, messages, prompt.tokens);
  return prompt;
}

}  // namespace outrider
