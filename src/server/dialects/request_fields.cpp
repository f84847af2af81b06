#include "server/dialects/request_fields.h"

#include <algorithm>
#include <set>

#include "server/dialects/sampling_fields.h"
#include "server/reply_defaults.h"

namespace outrider {
namespace {

Field find_thinking_budget(const Field& body) {
  for (const Field& field : {body["thinking"].peek("budget_tokens"), body["reasoning"].peek("max_tokens"),
                             body["chat_template_kwargs"].peek("thinking_budget")}) {
    if (field) return field;
  }
  return find_setting(body, {"thinking_budget_tokens", "reasoning_budget_tokens", "reasoning_budget",
                             "thinking_token_budget", "thinking_budget", "max_thinking_tokens"});
}

// A flag, or Ollama's and LM Studio's words for one, or an effort.
void read_thinking_switch(const Field& field, Thinking& thinking) {
  if (!field || field.is_object()) return;
  const std::string word = field.is_string() ? field.text() : field.flag_or(true) ? "on" : "off";
  thinking.enabled = word != "off";
  if (word != "on" && word != "off") thinking.effort = read_effort(field);
}

Thinking read_thinking(const Field& body) {
  Thinking thinking;
  if (body["thinking"].is_object()) {
    // between_tools is how some Claude models spell "off": they then write only short notes between their calls.
    const std::string type = body["thinking"]["type"].one_of({"enabled", "adaptive", "disabled", "between_tools"});
    thinking.enabled = type == "enabled" || type == "adaptive";
  }
  const Field reasoning = body["reasoning"];
  for (const Field& field :
       {body["thinking"], body["think"], body["enable_thinking"], reasoning, reasoning.peek("enabled")}) {
    read_thinking_switch(field, thinking);
  }
  for (const Field& field : {body["output_config"]["effort"], reasoning.peek("effort"), body["reasoning_effort"]}) {
    if (field) thinking.effort = read_effort(field);
  }
  thinking.budget = read_cap(find_thinking_budget(body));
  if (thinking.budget == kNoCap) thinking.budget.reset();
  if (const Field context = reasoning.peek("context"); context && context.text() != "auto") {
    thinking.preserve = context.one_of({"current_turn", "all_turns"}) == "all_turns";
  }
  if (const Field flag = body["preserve_thinking"]) thinking.preserve = flag.flag_or(true);
  return thinking;
}

// The whole history is always shown, so only an edit that keeps all of it is honoured.
void read_context_edits(const Field& field, Thinking& thinking, std::vector<std::string>& notes) {
  bool others = false;
  for (const Field& edit : (field.is_object() ? field["edits"] : field).items()) {
    const Field keep = edit["keep"];
    const bool keeps_all = edit.peek_text("type").starts_with("clear_thinking") &&
                           (edit.peek_text("keep") == "all" || keep.peek_text("type") == "all");
    if (keeps_all) thinking.preserve = true;
    others = others || !keeps_all;
  }
  if (others) notes.emplace_back("context_management is not supported: the history was neither cleared nor compacted");
}

void keep_allowed_tools(const Field& allowed, const ClientTools& tools, Conversation& conversation) {
  std::set<std::string> names;
  std::set<std::string> groups;
  for (const Field& tool : allowed["tools"].items()) {
    const std::string type = tool["type"].text_or("function");
    const std::string name = (tool[type].is_object() ? tool[type] : tool)["name"].text_or(type);
    (type == "namespace" ? groups : names).insert(model_name(tool["namespace"].text_or(""), name));
  }
  std::erase_if(conversation.tools, [&](const Tool& tool) {
    return !names.contains(tool.name) && !groups.contains(tools.at(tool.name).group);
  });
  if (allowed["mode"].text_or("auto") == "required") conversation.tool_choice.mode = ToolChoice::Mode::Required;
}

Conversation read_settings(const Field& body, const ServedModel& model, FieldNames honoured) {
  refuse_unsupported(body, honoured);
  for (const char* name : {"echo", "raw"}) {
    if (is_on(body[name])) body[name].reject("is supported only by /v1/completions");
  }
  const Field kwargs = body["chat_template_kwargs"];
  if (kwargs && !kwargs.is_object()) kwargs.reject("must be an object");
  const Field continues = body["continue_final_message"];
  const bool opens_turn = body["add_generation_prompt"].flag_or(true) || is_on(continues);
  if (!opens_turn && std::ranges::count(honoured, "add_generation_prompt") == 0) {
    body["add_generation_prompt"].reject("must be true, unless continue_final_message is");
  }
  Conversation conversation{.thinking = read_thinking(body),
                            .template_kwargs = kwargs.json(),
                            .continue_last = opens_turn && (!continues || is_on(continues)),
                            .add_generation_prompt = opens_turn,
                            .context_tokens = model.generator->context_tokens()};
  read_limits(body, model.chat->tokenizer(), conversation);
  return conversation;
}

}  // namespace

ChatRequestReader::ChatRequestReader(const Field& body, const ServedModel& model, FieldNames honoured)
    : body_(body),
      model_(model),
      conversation_(read_settings(body, model, honoured)),
      history_(body, conversation_, model.generator->image_reader()),
      format_(read_format(body)) {
  conversation_.response_format = format_.format;
  read_context_edits(body["context_management"], conversation_.thinking, notes_);
  if (body["output_config"]["task_budget"])
    notes_.emplace_back("output_config.task_budget is not supported, and is not applied");
}

void ChatRequestReader::set_format(const Field& format, bool strict_by_default) {
  read_typed_format(format, strict_by_default, format_);
  conversation_.response_format = format_.format;
}

void ChatRequestReader::add_instruction(std::string text) {
  std::vector<Message>& messages = conversation_.messages;
  messages.insert(std::ranges::find_if(messages, [](const Message& message) { return message.role != Role::System; }),
                  {Role::System, std::move(text)});
}

void ChatRequestReader::read_tool_choice(const ClientTools& tools) {
  ToolChoice& choice = conversation_.tool_choice;
  const Field field = body_["tool_choice"];
  choice.parallel =
      body_["parallel_tool_calls"].flag_or(true) && !field.peek("disable_parallel_tool_use").flag_or(false);
  if (!field) return;
  const std::string type = field.is_object() ? field["type"].text() : field.one_of({"auto", "none", "required", "any"});
  // Chat Completions nests the details under the type's name, and the others do not.
  const Field details = field.peek(type) ? field[type] : field;
  if (type == "allowed_tools") {
    keep_allowed_tools(details, tools, conversation_);
  } else if (type == "none") {
    choice.mode = ToolChoice::Mode::None;
  } else if (type == "required" || type == "any") {
    choice.mode = ToolChoice::Mode::Required;
  } else if (type != "auto") {
    const bool by_name = type == "function" || type == "custom" || type == "tool";
    choice.mode = ToolChoice::Mode::Named;
    choice.name = by_name ? model_name(details["namespace"].text_or(""), details["name"].text()) : type;
  }
}

ClientTools ChatRequestReader::finish() {
  ClientTools tools = history_.finish(notes_);
  read_tool_choice(tools);
  apply_defaults(model_.defaults, body_["chat_template_kwargs"], conversation_);
  const std::vector<Message>& messages = conversation_.messages;
  if (is_on(body_["continue_final_message"]) &&
      (messages.empty() || messages.back().role != Role::Assistant || !messages.back().tool_calls.empty())) {
    body_["continue_final_message"].reject("needs a last message that is the assistant's, and has no calls");
  }
  if (const Field verbosity = body_["verbosity"] ? body_["verbosity"] : body_["text"].peek("verbosity")) {
    const std::string level = verbosity.one_of({"low", "medium", "high"});
    if (level != "medium") add_instruction(level == "low" ? "Keep your answers brief." : "Answer in full detail.");
  }
  // A grammar holds the answer to a schema's form, but what the schema says in words has to be read.
  if (!format_.description.empty()) add_instruction("About the form of your answer: " + format_.description);
  const std::string& schema = conversation_.response_format.schema;
  if (conversation_.response_format.is_json() && (schema.find(R"("description":")") != std::string::npos ||
                                                  schema.find(R"("description": ")") != std::string::npos)) {
    add_instruction("Answer in JSON that follows this schema: " + schema);
  }
  return tools;
}

Job ChatRequestReader::prepare() const {
  Job job = make_job(body_, model_, [prepare = model_.chat->prepare_choices(conversation_, model_.cancelled)](int) {
    return prepare();
  });
  job.prepared.notes.insert(job.prepared.notes.end(), notes_.begin(), notes_.end());
  return job;
}

Job make_job(const Field& body, const ServedModel& model, std::function<PreparedRequest(int prompt)> prepare) {
  auto prepare_capped = [&model, prepare = std::move(prepare)](int prompt) {
    PreparedRequest prepared = prepare(prompt);
    prepared.request.max_tokens = capped(prepared.request.max_tokens, model.defaults);
    return prepared;
  };
  PreparedRequest prepared = prepare_capped(0);
  read_sampling(body, model, prepared.request);
  return {
      .prepared = std::move(prepared),
      .stream = body["stream"].flag_or(false),
      .hides_reasoning = !body["include_reasoning"].flag_or(true) || body["reasoning"].peek("exclude").flag_or(false),
      .keeps_stop_string = body["include_stop_str_in_output"].flag_or(false) || body["no_stop_trim"].flag_or(false),
      .prepare_again = std::move(prepare_capped)};
}

std::string read_effort(const Field& field) {
  return field.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
}

void refuse_chat_fields(const Field& body) {
  std::vector<Field> fields;
  if (read_cap(find_thinking_budget(body)).value_or(kNoCap) != kNoCap) fields.push_back(find_thinking_budget(body));
  for (const char* name : {"system", "tools", "think"}) {
    if (is_on(body[name])) fields.push_back(body[name]);
  }
  if (!fields.empty()) fields.front().reject("is supported only by the chat routes");
}

}  // namespace outrider
