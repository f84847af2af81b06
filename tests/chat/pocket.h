// The pocket model's vocabulary under any of the templates, and replies put back together.
#pragma once

#include <cstdint>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "chat/chat_format.h"

namespace outrider {

const Tokenizer& pocket_tokenizer();
std::string read_text(const std::string& path);
ChatFormat format_from_source(const std::string& source);
// `name` is the middle of a file's name in tests/data/templates.
const ChatFormat& pocket_format(const std::string& name = "qwen3.6");

// Cuts the ordinary text at random places, also inside characters.
std::vector<TokenId> encode_in_pieces(const std::string& text, std::uint64_t seed);

struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
  int finished_calls = 0;
  ReplyEnd end = ReplyEnd::Stop;
};

std::string describe(const Reply& reply);
// Throws std::logic_error if the events break the rules that reply.h states.
Reply parse_tokens(ReplyParser& parser, const std::vector<TokenId>& tokens, FinishReason reason = FinishReason::Stop);

std::vector<TokenId> allowed_tokens(Constraint& constraint);
// Draws tokens that the request's constraint allows, trying and taking back drafts on the way as the engine does.
// Throws std::logic_error if the constraint contradicts itself.
Reply random_reply(PreparedRequest& prepared, std::mt19937& random);

}  // namespace outrider
