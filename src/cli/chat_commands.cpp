#include "cli/chat_commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#include "chat/jinja/strings.h"
#include "cli/flag_values.h"
#include "cli/prompt_text.h"
#include "cli/suggestion.h"
#include "server/api_error.h"
#include "server/request_json.h"

namespace outrider::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kBlanks = " \t\n";
constexpr std::array<std::string_view, 3> kRoleNames{"system", "user", "assistant"};

constexpr const char* kHelp = R"(/system TEXT   sets the system message; alone it shows it, and /system none removes it
/think on|off  reasons before answering, or answers at once
/save FILE     writes the conversation as JSON
/load FILE     goes on with a saved one
/clear         forgets all but the system message
/figures       gives the last reply's figures in full
/exit          leaves, as Ctrl-D does
A line that ends in \ goes on. To send a message that begins with /, put a space before it.)";

// No shell has read it, and a file that is dropped on a terminal comes in quotes.
fs::path path_of(std::string_view typed, std::string_view command) {
  if (typed.size() > 1 && (typed.front() == '\'' || typed.front() == '"') && typed.back() == typed.front()) {
    typed = typed.substr(1, typed.size() - 2);
  }
  if (typed.empty()) throw std::runtime_error(fmt::format("{} needs the name of a file", command));
  const char* home = std::getenv("HOME");
  return typed.starts_with("~/") && home != nullptr ? fs::path(home) / typed.substr(2) : fs::path(typed);
}

std::vector<Message> read_chat(const fs::path& file) {
  const std::string text = read_text_file(file);
  JsonNode json;
  try {
    json = parse_request_json(text);
  } catch (const ApiError&) {
    throw std::runtime_error(fmt::format("{} is not a saved chat: it holds no JSON object", file.native()));
  }
  try {
    const Field turns = Field(json)["messages"];
    if (!turns.is_array()) turns.reject("must be an array");
    std::vector<Message> messages;
    for (const Field& turn : turns.items()) {
      const std::string role = turn["role"].one_of({kRoleNames[0], kRoleNames[1], kRoleNames[2]});
      if (turn["tool_calls"].size() > 0) turn["tool_calls"].reject("is not supported in this chat");
      messages.push_back({.role = static_cast<Role>(parse_choice(role, kRoleNames)),
                          .content = turn["content"].text(),
                          .reasoning = turn["reasoning_content"].text_or("")});
    }
    return messages;
  } catch (const ApiError& error) {
    throw std::runtime_error(fmt::format("{} is not a saved chat: {}", file.native(), error.what()));
  }
}

// In the form of a request to /v1/chat/completions.
std::string chat_json(const std::vector<Message>& messages) {
  std::vector<std::string> turns;
  turns.reserve(messages.size());
  for (const Message& message : messages) {
    turns.push_back(fmt::format(
        R"(  {{"role": "{}", {}"content": {}}})", kRoleNames.at(static_cast<std::size_t>(message.role)),
        message.reasoning.empty() ? "" : fmt::format(R"("reasoning_content": {}, )", json_string(message.reasoning)),
        json_string(message.content)));
  }
  return fmt::format("{{\"messages\": [\n{}\n]}}\n", fmt::join(turns, ",\n"));
}

// The old file stays whole until the new one is, and only its owner can read the new one.
void replace_file(const fs::path& file, const std::string& text) {
  std::string draft = file.native() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), file);
  errno = ENOSPC;  // A short write sets none.
  const bool written = write(descriptor, text.data(), text.size()) == std::ssize(text) && fsync(descriptor) == 0 &&
                       rename(draft.c_str(), file.c_str()) == 0;
  const int error = errno;
  close(descriptor);
  if (written) return;
  unlink(draft.c_str());
  throw std::system_error(error, std::generic_category(), file);
}

std::string save(const fs::path& file, const ChatState& state) {
  if (fs::exists(file)) {
    try {
      read_chat(file);
    } catch (const std::runtime_error&) {
      return fmt::format("{} exists and is not a saved chat, so it is left alone", file.native());
    }
  }
  replace_file(fs::weakly_canonical(file), chat_json(state.messages));
  return fmt::format("saved {} messages in {}{}", state.messages.size(), file.native(),
                     state.images.empty() ? "" : "; the images are not in it, so give --image again before /load");
}

bool has_system(const ChatState& state) { return !state.messages.empty() && state.messages[0].role == Role::System; }

std::string set_system(std::string_view text, ChatState& state) {
  std::vector<Message>& messages = state.messages;
  if (text.empty()) return has_system(state) ? messages.front().content : "there is no system message";
  if (has_system(state)) messages.erase(messages.begin());
  if (text == "none") return "there is no system message now";
  messages.insert(messages.begin(), {.role = Role::System, .content = std::string(text)});
  return "the system message is set";
}

std::string obey(std::string_view command, std::string_view rest, ChatState& state) {
  if (command == "/help" || command == "/?") return kHelp;
  if (command == "/system") return set_system(rest, state);
  if (command == "/think") {
    state.think = rest.empty() || parse_switch(rest);
    return *state.think ? "thinking is on" : "thinking is off";
  }
  if (command == "/save") return save(path_of(rest, command), state);
  if (command == "/load") {
    state.messages = read_chat(path_of(rest, command));
    return fmt::format("loaded {} messages", state.messages.size());
  }
  if (command == "/clear") {
    state.messages.resize(has_system(state) ? 1 : 0);
    state.images.clear();
    return "the conversation is forgotten";
  }
  if (command == "/figures") return state.figures.empty() ? "there has been no reply yet" : state.figures;
  state.ended = command == "/exit" || command == "/quit" || command == "/bye";
  if (state.ended) return {};
  const std::vector<std::string> known{"/help", "/system", "/think", "/save", "/load", "/clear", "/figures", "/exit"};
  const std::optional<std::string> meant = nearest_word(command, known);
  return fmt::format("unknown command {}, so nothing was sent; {}", command,
                     meant ? fmt::format("did you mean {}?", *meant) : "see /help");
}

}  // namespace

bool is_chat_command(std::string_view typed) {
  return typed.starts_with('/') &&
         typed.substr(0, typed.find_first_of(kBlanks)).find_first_of("/*", 1) == std::string_view::npos;
}

std::string obey_chat_command(std::string_view typed, ChatState& state) {
  const std::string_view command = typed.substr(0, typed.find_first_of(kBlanks));
  try {
    return obey(command, jinja::strip(typed.substr(command.size())), state);
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace outrider::cli
