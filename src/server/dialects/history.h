// A request's messages and tools, as they are read. Clients mix the dialects' shapes, so one reader takes them all.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "chat/conversation.h"
#include "server/dialects/content.h"
#include "server/dialects/tool_list.h"

namespace outrider {

Role read_role(const Field& field);
// A call's arguments, sent as JSON or as a string of it.
std::string read_arguments(const Field& field);
// Those of a custom tool's call.
std::string custom_arguments(const Field& input);

class History {
 public:
  // Reads the request's own tools, since its messages may change them.
  History(const Field& body, Conversation& conversation, const vision::ImageReader* images);

  void read_messages(const Field& messages);
  void read_message(const Field& field);
  void add(Message message);
  // The last message if it is the assistant's and `continues` it, or else a new one.
  Message& assistant_turn(bool (*continues)(const Message&));
  // Makes a change to the tools at this point of the history.
  void change_tools(const std::function<void(ToolList&)>& change);

  // Refuses a newest message that the model could not read in full. Adds notes for what was left out.
  ClientTools finish(std::vector<std::string>& notes);

  ContentReader& content() { return content_; }
  Conversation& conversation() { return conversation_; }

 private:
  void read_block(const Field& block, Message& message);
  void read_tool_change(const Field& block);
  void read_calls(const Field& field, Message& message);
  void end_assistant_part(Message& message);

  Conversation& conversation_;
  ContentReader content_;
  ToolList tools_;
  bool names_assistants_ = false;  // they have different names
  bool answered_ = false;          // the assistant has had a turn
  bool expects_results_ = false;
  std::optional<ContentReader::Unreadable> unreadable_;  // in the newest user message
  std::size_t newest_question_ = 0;
};

}  // namespace outrider
