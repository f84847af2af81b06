#include "server/dialects/tool_list.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "server/dialects/content.h"

namespace outrider {
namespace {

constexpr std::size_t kMaxGroupBytes = 256;
constexpr std::size_t kMaxNamedKinds = 16;
constexpr const char* kCustomSchema =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})";

// Tools that the client runs, and whose schema their API leaves to the server.
struct BuiltInTool {
  std::string_view type;  // without the date that Anthropic's have
  const char* item_key;
  const char* description;
  const char* properties;
  const char* required;
};

constexpr BuiltInTool kBuiltInTools[] = {
    {"bash", nullptr, "Runs a command in a bash session that lasts between calls, or restarts the session.",
     R"("command":{"type":"string"},"restart":{"type":"boolean"})", ""},
    {"text_editor", nullptr,
     "Views a file or folder, creates a file from file_text, replaces the one occurrence of old_str by new_str, or "
     "inserts insert_text after line insert_line.",
     R"("command":{"enum":["view","create","str_replace","insert"]},"path":{"type":"string"},)"
     R"("view_range":{"type":"array","items":{"type":"integer"}},"file_text":{"type":"string"},)"
     R"("old_str":{"type":"string"},"new_str":{"type":"string"},"insert_line":{"type":"integer"},)"
     R"("insert_text":{"type":"string"})",
     R"("command","path")"},
    {"memory", nullptr,
     "Reads and edits your files under /memories, which last between conversations. rename takes old_path and "
     "new_path, and the other commands take path.",
     R"("command":{"enum":["view","create","str_replace","insert","delete","rename"]},"path":{"type":"string"},)"
     R"("view_range":{"type":"array","items":{"type":"integer"}},"file_text":{"type":"string"},)"
     R"("old_str":{"type":"string"},"new_str":{"type":"string"},"insert_line":{"type":"integer"},)"
     R"("insert_text":{"type":"string"},"old_path":{"type":"string"},"new_path":{"type":"string"})",
     R"("command")"},
    {"shell", "action", "Runs shell commands in turn.",
     R"("commands":{"type":"array","items":{"type":"string"}},"timeout_ms":{"type":"integer"},)"
     R"("max_output_length":{"type":"integer"})",
     R"("commands")"},
    {"local_shell", "action", "Runs a program. command holds its name and then its arguments.",
     R"("command":{"type":"array","items":{"type":"string"}},"working_directory":{"type":"string"},)"
     R"("timeout_ms":{"type":"integer"})",
     R"("command")"},
    {"apply_patch", "operation",
     "Creates, updates or deletes a file. To create one, begin each line of diff with +. To update one, begin each "
     "hunk with a line @@, and each of its lines with a space, - or +.",
     R"("type":{"enum":["create_file","update_file","delete_file"]},"path":{"type":"string"},"diff":{"type":"string"})",
     R"("type","path")"},
    {"tool_search", "arguments", "Finds more tools.", R"("query":{"type":"string"})", R"("query")"},
};

const BuiltInTool* find_built_in(std::string_view type) {
  const auto* found = std::ranges::find(kBuiltInTools, type.substr(0, type.find("_20")), &BuiltInTool::type);
  return found == std::end(kBuiltInTools) ? nullptr : found;
}

bool runs_on_server(const Field& tool, std::string_view type) {
  return tool["environment"].peek_text("type").starts_with("container") ||
         (type == "tool_search" && tool["execution"].text_or("server") != "client");
}

// The kind goes to the log, which must not get arbitrary text from a client.
std::string kind_name(const std::string& type) {
  const bool plain =
      type.size() <= 48 && type.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
  return plain ? type : "unknown";
}

std::string describe(const Field& tool) {
  std::string text = tool["description"].text_or("");
  const Field format = tool["format"];
  if (const Field grammar = (format.peek("grammar") ? format["grammar"] : format).peek("definition")) {
    append_line(text, "The input must follow this grammar:\n" + grammar.text());
  }
  for (const auto& [key, label] :
       {std::pair{"input_examples", "Examples of its input: "}, {"output_schema", "The schema of its result: "}}) {
    if (tool[key].size() > 0) append_line(text, label + tool[key].json());
  }
  if (const Field skills = tool["environment"].peek("skills"); skills.size() > 0) {
    append_line(text, "Skills, each described by the files at its path: " + skills.json());
  }
  return text;
}

std::string function_json(const Tool& tool) {
  return fmt::format(R"({{"type": "function", "function": {{"name": {}, "description": {}, "parameters": {}}}}})",
                     json_string(tool.name), json_string(tool.description),
                     tool.parameters.empty() ? "{}" : tool.parameters);
}

}  // namespace

std::string model_name(std::string_view group, std::string_view name) {
  return fmt::format("{}{}{}", group, group.empty() || group.ends_with("__") ? "" : "__", name);
}

const char* built_in_item_key(std::string_view name) {
  const BuiltInTool* tool = find_built_in(name);
  return tool == nullptr ? nullptr : tool->item_key;
}

void ToolList::add(const Field& field, const std::string& group) {
  const std::string type = field["type"].text_or("function");
  if (type == "namespace") {
    const std::string name = field["name"].text();
    if (name.size() > kMaxGroupBytes) field["name"].reject(fmt::format("has more than {} bytes", kMaxGroupBytes));
    const std::string description = field["description"].text_or("");
    if (!description.empty()) group_description_ = fmt::format("About all tools of {}: {}", name, description);
    for (const Field& tool : field["tools"].items()) add(tool, name);
    group_description_.clear();
    return;
  }
  // Chat Completions nests the details under the type's name, and the others do not.
  const Field details = field[type].is_object() ? field[type] : field;
  Tool tool{.description = describe(details),
            .parameters = details.any_of({"parameters", "input_schema"}).json(),
            .strict = details["strict"].flag_or(false)};
  ClientTool client_tool{.group = group};
  if (type == "function" || type == "custom" || details["input_schema"]) {
    client_tool.name = (details["name"] ? details["name"] : field[type]["name"]).text();
    client_tool.custom = type == "custom" && tool.parameters.empty();
    if (client_tool.custom) tool.parameters = kCustomSchema;
    if (details["format"].peek_text("type") == "grammar") has_grammar_ = true;
  } else if (const BuiltInTool* known = find_built_in(type); known != nullptr && !runs_on_server(field, type)) {
    client_tool.name = known->item_key == nullptr ? field["name"].text_or(type) : type;
    client_tool.item_key = known->item_key;
    if (!details["description"])
      tool.description.insert(0, fmt::format("{}{}", known->description, tool.description.empty() ? "" : "\n"));
    if (tool.parameters.empty()) {
      tool.parameters =
          fmt::format(R"({{"type":"object","properties":{{{}}},"required":[{}]}})", known->properties, known->required);
    }
  } else {
    if (left_out_.size() < kMaxNamedKinds) left_out_.insert(kind_name(type));
    return;
  }
  append_line(tool.description, std::exchange(group_description_, {}));
  tool.name = model_name(group, client_tool.name);
  define(std::move(tool), std::move(client_tool), field);
}

void ToolList::define(Tool tool, ClientTool client_tool, const Field& cause) {
  const auto [place, fresh] = places_.emplace(tool.name, entries_.size());
  if (fresh) entries_.emplace_back();
  if (fresh && !client_tool.group.empty()) groups_.emplace(client_tool.group, place->second);
  Entry& entry = entries_[place->second];
  if (!fresh && entry.tool.description == tool.description && entry.tool.parameters == tool.parameters) {
    change_aloud(entry, true, cause);
  } else {
    change(entry, true, cause);
    if (listed_) append_line(announcement_, "From now on you may call this function too:\n" + function_json(tool));
  }
  client_tools_[tool.name] = std::move(client_tool);
  entry.tool = std::move(tool);
}

bool ToolList::change(Entry& entry, bool available, const Field& cause) {
  if (++changes_ > kMaxToolChanges) {
    cause.reject(fmt::format("is past the limit of {} definitions and changes of tools", kMaxToolChanges));
  }
  if (std::exchange(entry.available, available) == available) return false;
  available_ = available ? available_ + 1 : available_ - 1;
  return true;
}

void ToolList::change_aloud(Entry& entry, bool available, const Field& cause) {
  if (!change(entry, available, cause) || !listed_) return;
  append_line(announcement_, fmt::format("The function {:.256} is {}.", entry.tool.name,
                                         available ? "available again" : "no longer available"));
}

void ToolList::set_available(const Field& reference, bool available) {
  const std::string name = reference["name"].text_or(reference["type"].text_or(""));
  if (reference.peek_text("type") == "namespace") {
    for (auto [member, end] = groups_.equal_range(name); member != end; ++member) {
      change_aloud(entries_[member->second], available, reference);
    }
  } else if (const auto place = places_.find(model_name(reference["namespace"].text_or(""), name));
             place != places_.end()) {
    change_aloud(entries_[place->second], available, reference);
  } else if (available && left_out_.size() < kMaxNamedKinds) {
    left_out_.insert(kind_name(reference["type"].text_or("function")));
  }
}

void ToolList::withdraw_all(const Field& cause) {
  for (Entry& entry : entries_) change_aloud(entry, false, cause);
}

std::vector<Tool> ToolList::available_tools() const {
  std::vector<Tool> tools;
  for (const Entry& entry : entries_) {
    if (entry.available) tools.push_back(entry.tool);
  }
  return tools;
}

void ToolList::fix_listing() {
  // Without a list, the template would not say how to make a call.
  if (!listed_ && available_ > 0) listed_ = available_tools();
}

std::string ToolList::take_announcement() { return std::exchange(announcement_, {}); }

ClientTools ToolList::finish(Conversation& conversation, std::vector<std::string>& notes) {
  conversation.tools = available_tools();
  conversation.listed_tools = std::move(listed_);
  if (has_grammar_) notes.emplace_back("a custom tool's grammar is shown to the model, not enforced");
  if (!left_out_.empty()) {
    notes.push_back(fmt::format("tools of these types are not supported, and the model was not offered them: {}",
                                fmt::join(left_out_, ", ")));
  }
  return std::move(client_tools_);
}

}  // namespace outrider
