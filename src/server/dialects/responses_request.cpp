// OpenAI's Responses, going in: POST /v1/responses.
#include <algorithm>

#include "server/dialects/request_fields.h"
#include "server/dialects/responses_reply.h"

namespace outrider {
namespace {

constexpr const char* kNothingStored =
    "is not supported: this server stores nothing, so send the whole history in input";

// One turn of the model comes back as several items: reasoning, then text, then calls.
bool takes_reasoning(const Message& turn) { return turn.content.empty() && turn.tool_calls.empty(); }
bool takes_text(const Message& turn) { return turn.content.empty() || !turn.tool_calls.empty(); }
bool takes_call(const Message& /*turn*/) { return true; }

std::string call_id(const Field& item) { return item.any_of({"call_id", "id"}).text_or(""); }

void add_result(const Field& item, std::string text, History& history) {
  history.add({.role = Role::Tool, .content = std::move(text), .tool_call_id = call_id(item)});
}

// The call of a built-in tool. One that OpenAI's server ran has no call_id, and holds its own result.
void read_built_in_call(const Field& item, const std::string& tool, History& history) {
  ContentReader& content = history.content();
  const char* key = tool == "mcp" ? "arguments" : built_in_item_key(tool);
  history.assistant_turn(takes_call)
      .tool_calls.push_back(
          {.name = tool == "mcp" ? model_name(item["server_label"].text_or(""), item["name"].text_or("")) : tool,
           .arguments = key != nullptr ? read_arguments(item[key])
                                       : content.read_record(item, {"type", "status", "results", "result", "outputs",
                                                                    "output", "error"}),
           .id = call_id(item)});
  if (item["call_id"] || tool == "tool_search") return;
  std::string result;
  for (const Field& part : {item["results"], item["outputs"], item["output"], item["error"]}) {
    if (part) append_line(result, part.is_string() ? part.text() : content.read_record(part));
  }
  if (item["result"])
    append_line(result,
                tool == "image_generation" ? content.placeholder("an image") : content.read_result(item["result"]));
  add_result(item, result.empty() ? item["status"].text_or("") : result, history);
}

void add_tools(const Field& item, History& history) {
  history.change_tools([&](ToolList& tools) {
    for (const Field& tool : item["tools"].items()) tools.add(tool);
  });
}

void read_configuration_update(const Field& item, ChatRequestReader& reader) {
  if (const Field effort = item["reasoning"]["effort"]) reader.conversation().thinking.effort = read_effort(effort);
  reader.set_format(item["text"]["format"], false);
  const Field update = item["tools"];
  reader.history().change_tools([&](ToolList& tools) {
    if (update["replace"]) tools.withdraw_all(update["replace"]);
    for (const Field& reference : update["remove"].items()) tools.set_available(reference, false);
    for (const Field& entry : update.any_of({"replace", "add"}).items()) {
      if (entry["reference"]) {
        tools.set_available(entry["reference"], true);
      } else {
        tools.add(entry["definition"]);
      }
    }
  });
}

void read_item(const Field& item, ChatRequestReader& reader) {
  History& history = reader.history();
  ContentReader& content = history.content();
  const std::string type = item["type"].text_or(item["role"] || !item["id"] ? "message" : "item_reference");
  if (type == "message" && read_role(item["role"]) == Role::Assistant && !item["tool_calls"]) {
    Message& turn = history.assistant_turn(takes_text);
    append_line(turn.content, content.read_content(item["content"]));
  } else if (type == "message") {
    history.read_message(item);
  } else if (type == "reasoning") {
    std::string text = content.read_content(item["content"]);
    append_line(history.assistant_turn(takes_reasoning).reasoning,
                text.empty() ? content.read_content(item["summary"]) : std::move(text));
  } else if (type == "function_call" || type == "custom_tool_call") {
    history.assistant_turn(takes_call)
        .tool_calls.push_back(
            {.name = model_name(item["namespace"].text_or(""), item["name"].text_or("")),
             .arguments = type == "function_call" ? read_arguments(item["arguments"]) : custom_arguments(item["input"]),
             .id = call_id(item)});
  } else if (type == "item_reference" || type.starts_with("compaction")) {
    item["type"].reject((type == "item_reference" ? type : "compaction") + " " + kNothingStored);
  } else if (type == "additional_tools") {
    add_tools(item, history);
  } else if (type == "configuration_update") {
    read_configuration_update(item, reader);
  } else if (type == "tool_search_output") {
    add_result(item, item["tools"].size() > 0 ? "The tools that were found can now be called." : "No tools were found.",
               history);
    add_tools(item, history);
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    add_result(item, content.read_result(item["output"]), history);
  } else if (type.ends_with("_call") || type == "program") {
    read_built_in_call(item, type.substr(0, type.rfind("_call")), history);
  } else if (type.ends_with("_output")) {
    const bool plain = item["output"].is_string() && item.peek_text("status") != "failed";
    add_result(item, plain ? item["output"].text() : content.read_record(item, {"type"}), history);
  } else {
    // What is not known to come from the application gets no more authority than a tool's result.
    const bool reminder = type == "current_time_reminder" || type == "reasoning_deadline";
    history.add({reminder ? Role::System : Role::Tool, content.read_record(item)});
  }
}

Job read(const Field& body, const ServedModel& model) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name]) body[name].reject(kNothingStored);
  }
  ChatRequestReader reader(body, model);
  if (body["input"].is_string()) {
    reader.history().add({Role::User, body["input"].text()});
  } else {
    for (const Field& item : body["input"].items()) read_item(item, reader);
  }
  if (reader.conversation().messages.empty()) body["input"].reject("must hold at least one message");
  ClientTools tools = reader.finish();

  Job job = reader.prepare();
  const int alternatives = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  const bool with_logprobs = alternatives > 0 || std::ranges::any_of(body["include"].items(), [](const Field& item) {
                               return item.text() == "message.output_text.logprobs";
                             });
  if (with_logprobs) job.prepared.request.top_logprobs = alternatives;
  job.writer = make_response_writer(body, model, std::move(tools), with_logprobs);
  return job;
}

}  // namespace

const Dialect kResponses{.name = "responses", .read = read, .overflow = openai_overflow, .overflow_in_stream = true};

}  // namespace outrider
