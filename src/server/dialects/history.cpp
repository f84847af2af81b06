#include "server/dialects/history.h"

#include <algorithm>
#include <span>
#include <utility>

#include "server/dialects/request_fields.h"

namespace outrider {
namespace {

bool says_nothing(const Message& message) {
  return message.content.empty() && message.reasoning.empty() && message.tool_calls.empty();
}

// Each server and proxy returns reasoning in a field of its own, and some in two.
std::string read_reasoning(const Field& message) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking", "reasoning_text"}) {
    if (!message.peek_text(key).empty()) return message[key].text();
  }
  std::string text;
  const Field blocks = message.any_of({"reasoning_details", "thinking_blocks"});
  for (const Field& block : blocks.is_array() ? blocks.items() : std::vector<Field>()) {
    for (const char* key : {"text", "thinking", "summary"}) append_line(text, std::string(block.peek_text(key)));
  }
  return text;
}

const char* result_prefix(const Field& block) {
  if (block["is_error"].flag_or(false) || block.peek_text("status") == "failed") return "Error: ";
  return block.peek_text("status") == "running" ? "Still running: " : "";
}

}  // namespace

Role read_role(const Field& field) {
  const std::string role = field.one_of({"system", "developer", "user", "assistant", "tool", "function"});
  if (role == "user") return Role::User;
  if (role == "assistant") return Role::Assistant;
  return role == "system" || role == "developer" ? Role::System : Role::Tool;
}

std::string read_arguments(const Field& field) { return field.is_string() ? field.text() : field.json(); }
std::string custom_arguments(const Field& input) { return input ? R"({"input":)" + input.json() + "}" : ""; }

History::History(const Field& body, Conversation& conversation, const vision::ImageReader* images)
    : conversation_(conversation), content_(conversation, images) {
  for (const Field& tool : body["tools"].items()) tools_.add(tool);
  for (const Field& system : {body["system"], body["instructions"]}) {
    for (const Field& block : system.string_or_items()) add({Role::System, content_.read_part(block)});
  }
}

void History::add(Message message) {
  std::optional<ContentReader::Unreadable> unreadable = content_.take_unreadable();
  if (message.role == Role::User) {
    unreadable_ = std::move(unreadable);
    newest_question_ = conversation_.messages.size();
  }
  if (message.role == Role::Assistant) {
    answered_ = true;
    expects_results_ = !message.tool_calls.empty();
  }
  conversation_.messages.push_back(std::move(message));
}

Message& History::assistant_turn(bool (*continues)(const Message&)) {
  std::vector<Message>& messages = conversation_.messages;
  if (messages.empty() || messages.back().role != Role::Assistant || !continues(messages.back())) {
    add({.role = Role::Assistant});
  }
  return messages.back();
}

void History::change_tools(const std::function<void(ToolList&)>& change) {
  if (answered_) tools_.fix_listing();
  change(tools_);
  if (std::string text = tools_.take_announcement(); !text.empty()) {
    conversation_.messages.push_back({Role::System, std::move(text)});
  }
}

void History::read_tool_change(const Field& block) {
  const Field tool = block["tool"];
  change_tools([&](ToolList& tools) {
    if (tool["definition"]) return tools.add(tool["definition"]);
    tools.set_available(tool, block.peek_text("type") == "tool_addition");
  });
}

// Anthropic's server puts the results of the tools that it ran in the middle of the assistant's message.
void History::end_assistant_part(Message& message) {
  if (message.role == Role::Assistant && !says_nothing(message)) add(std::exchange(message, {.role = Role::Assistant}));
}

void History::read_block(const Field& block, Message& message) {
  std::vector<Message>& messages = conversation_.messages;
  const std::string_view type = block.peek_text("type");
  const bool of_assistant = message.role == Role::Assistant;
  if (type == "thinking" || type == "reasoning") {
    append_line(of_assistant ? message.reasoning : message.content,
                content_.read_content(block.any_of({"thinking", "text", "reasoning"})));
  } else if (type.ends_with("tool_use") && of_assistant) {
    message.tool_calls.push_back(
        {model_name(block.any_of({"toolset_name", "server_name"}).text_or(""), block["name"].text_or("")),
         read_arguments(block["input"]), block["id"].text_or("")});
  } else if (type.ends_with("tool_result")) {
    end_assistant_part(message);
    const Field result = block["content"];
    const bool of_client = type == "tool_result" || type == "mcp_tool_result";
    messages.push_back(
        {.role = Role::Tool,
         .content = result_prefix(block) + (of_client ? content_.read_result(result) : content_.read_record(result)),
         .tool_call_id = block["tool_use_id"].text_or("")});
  } else if (type == "tool_addition" || type == "tool_removal") {
    read_tool_change(block);
  } else if (type == "compaction") {
    end_assistant_part(message);
    for (const Field& change : block["tool_changes"].items()) read_tool_change(change);
    if (block["content"])
      messages.push_back({Role::User, "A summary of the conversation so far:\n" + block["content"].text()});
  } else if (type != "redacted_thinking" && type != "fallback") {
    append_line(message.content, content_.read_part(block));
  }
}

void History::read_calls(const Field& field, Message& message) {
  const auto add_call = [&](const Field& call, std::string arguments, std::string id) {
    if (message.role == Role::Assistant) {
      message.tool_calls.push_back({call["name"].text_or(""), std::move(arguments), std::move(id)});
    } else {
      append_line(message.content, content_.read_record(call));
    }
  };
  if (const Field call = field["function_call"]) add_call(call, read_arguments(call["arguments"]), "");
  for (const Field& entry : field["tool_calls"].items()) {
    const Field call = entry["function"] || entry["custom"] ? entry.any_of({"function", "custom"}) : entry;
    add_call(
        call,
        entry["custom"] ? custom_arguments(call["input"]) : read_arguments(call.any_of({"arguments", "args", "input"})),
        entry["id"].text_or(""));
  }
}

void History::read_message(const Field& field) {
  content_.take_unreadable();  // It was not in this message.
  const std::size_t before = conversation_.messages.size();
  Message message{.role = read_role(field["role"]), .tool_call_id = field["tool_call_id"].text_or("")};
  const Field content = field["content"];
  if (message.role == Role::Tool) {
    message.content = content_.read_result(content);
  } else if (content.is_array()) {
    for (const Field& block : content.items()) read_block(block, message);
  } else {
    message.content = content_.read_content(content);
  }
  if (message.role == Role::Assistant && message.reasoning.empty()) message.reasoning = read_reasoning(field);
  append_line(message.content, field["refusal"].text_or(""));
  if (field["audio"]) append_line(message.content, content_.placeholder("audio"));
  for (const Field& image : field["images"].items()) append_line(message.content, content_.read_image(image));
  read_calls(field, message);

  // Templates have no place for a name. A lone assistant would imitate its own, and a result is known by its call.
  const std::string name = field.any_of({"name", "tool_name"}).text_or("");
  const bool named =
      message.role == Role::Assistant ? names_assistants_ : message.role != Role::Tool || !expects_results_;
  if (named && !name.empty() && !message.content.empty()) message.content.insert(0, name + ": ");

  if (const Field effort = field["output_config"]["effort"]) conversation_.thinking.effort = read_effort(effort);
  if (conversation_.messages.size() == before || !says_nothing(message)) add(std::move(message));
  for (const Field& tool : field["tools"].items()) change_tools([&](ToolList& tools) { tools.add(tool); });
}

void History::read_messages(const Field& messages) {
  const std::vector<Field> fields = messages.items();
  if (fields.empty()) messages.reject("must hold at least one message");
  const Field* newest_user = fields.data();
  std::string_view assistant;
  for (const Field& field : fields) {
    const std::string_view role = field.peek_text("role");
    if (role == "user") newest_user = &field;
    if (const std::string_view name = field.peek_text("name"); role == "assistant" && !name.empty()) {
      names_assistants_ = names_assistants_ || (!assistant.empty() && name != assistant);
      assistant = name;
    }
  }
  for (const Field& field : fields) {
    if (&field >= newest_user || field.peek_text("clear_at") != "next_user_message") read_message(field);
  }
}

ClientTools History::finish(std::vector<std::string>& notes) {
  if (unreadable_) {
    // A message that another model has begun to answer is history too.
    const auto later = std::span(conversation_.messages).subspan(newest_question_);
    if (std::ranges::all_of(later, [](const Message& message) { return message.tool_calls.empty(); })) {
      content_.refuse(*unreadable_);
    }
  }
  if (content_.replaced_any()) {
    notes.emplace_back("an image was replaced, or another part that is not text, by a line that tells the model so");
  }
  return tools_.finish(conversation_, notes);
}

}  // namespace outrider
