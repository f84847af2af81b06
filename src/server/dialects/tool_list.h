// A request's tools, in any dialect's spelling, as the plain functions that the model knows.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "server/request_json.h"

namespace outrider {

inline constexpr std::size_t kMaxToolChanges = 32768;  // definitions, additions and removals

// How the client knows a tool.
struct ClientTool {
  std::string name;
  std::string group;    // its namespace, if it has one
  bool custom = false;  // takes raw text, which the model writes as the parameter `input`
  // For one of Responses' built-in tools that the client runs: the key of the arguments in its item, NAME_call.
  const char* item_key = nullptr;
};
using ClientTools = std::map<std::string, ClientTool>;  // by the name that the model knows

std::string model_name(std::string_view group, std::string_view name);
// Null unless it is the name of such a built-in tool.
const char* built_in_item_key(std::string_view name);

class ToolList {
 public:
  // A definition, which replaces any of the same name.
  void add(const Field& tool) { add(tool, ""); }
  // `reference` names a tool or a namespace that was defined before.
  void set_available(const Field& reference, bool available);
  void withdraw_all(const Field& cause);

  // From here on, changes are told in the history. The prompt's list stays as it is, and with it the cached prefix.
  void fix_listing();
  // What to tell the model of the changes since the last call.
  std::string take_announcement();

  // Sets the conversation's tools, and says which kinds were left out.
  ClientTools finish(Conversation& conversation, std::vector<std::string>& notes);

 private:
  struct Entry {
    Tool tool;
    bool available = false;
  };

  void add(const Field& field, const std::string& group);
  void define(Tool tool, ClientTool client_tool, const Field& cause);
  // Returns whether that is news.
  bool change(Entry& entry, bool available, const Field& cause);
  void change_aloud(Entry& entry, bool available, const Field& cause);
  [[nodiscard]] std::vector<Tool> available_tools() const;

  std::vector<Entry> entries_;
  std::map<std::string, std::size_t> places_;
  std::multimap<std::string, std::size_t> groups_;
  ClientTools client_tools_;
  std::optional<std::vector<Tool>> listed_;
  std::string announcement_;
  std::string group_description_;  // goes with the next tool that is defined
  std::set<std::string> left_out_;
  bool has_grammar_ = false;
  std::size_t available_ = 0;
  std::size_t changes_ = 0;
};

}  // namespace outrider
