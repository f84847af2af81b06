// The commands of the terminal chat.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/conversation.h"

namespace outrider::cli {

struct ChatState {
  std::vector<Message> messages;
  std::optional<bool> think;
  std::string figures;  // of the last reply, in full
  bool ended = false;
  std::vector<std::shared_ptr<const vision::Image>> images;  // shown before the first message
};

// Whatever begins with a slash is one, known or not, unless it begins a path or a comment: /etc/hosts, // or /*.
bool is_chat_command(std::string_view typed);

// Gives what to tell the user. A command that fails changes nothing.
std::string obey_chat_command(std::string_view typed, ChatState& state);

}  // namespace outrider::cli
