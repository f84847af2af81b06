#include "chat/pocket.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>

#include "formats/gguf.h"
#include "text/utf8.h"

namespace outrider {
namespace {

constexpr int kRows = 4096;

void check(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

void add_events(const std::vector<ReplyEvent>& events, Reply& reply) {
  using Kind = ReplyEvent::Kind;
  for (const ReplyEvent& event : events) {
    const bool in_call = reply.finished_calls < std::ssize(reply.calls);
    check(to_valid_utf8(event.text) == event.text, "an event is not UTF-8");
    check(event.text.empty() == (event.kind == Kind::CallEnd), "an event is empty");
    check(in_call == (event.kind == Kind::CallArguments || event.kind == Kind::CallEnd), "events overlap a call");
    if (event.kind == Kind::Reasoning) {
      check(reply.content.empty() && reply.calls.empty(), "reasoning comes late");
      reply.reasoning += event.text;
    } else if (event.kind == Kind::Content) {
      reply.content += event.text;
    } else {
      if (event.kind == Kind::CallStart) reply.calls.push_back({.name = event.text});
      if (event.kind == Kind::CallArguments) reply.calls.back().arguments += event.text;
      if (event.kind == Kind::CallEnd) ++reply.finished_calls;
      check(event.call == std::ssize(reply.calls) - 1, "a call has the wrong number");
    }
  }
}

// Tokens that close something, or that a grammar could get wrong, are drawn far more often than their share.
TokenId draw(const std::vector<TokenId>& allowed, std::mt19937& random) {
  check(!allowed.empty(), "no token is allowed");
  const Tokenizer& tokenizer = pocket_tokenizer();
  constexpr std::array<std::string_view, 6> kFavourites{"\"", "]}", "\",]}\n", "\\\t\x01<'.-e", "ud8", ""};
  const std::string_view wanted = kFavourites[random() % kFavourites.size()];
  std::vector<TokenId> favoured;
  std::ranges::copy_if(allowed, std::back_inserter(favoured), [&](TokenId token) {
    const std::string_view bytes = tokenizer.token_bytes(token);
    return tokenizer.kind(token) != TokenKind::Ordinary ||
           (bytes.size() == 1 && wanted.find(bytes) != std::string::npos);
  });
  const std::vector<TokenId>& from = favoured.empty() || wanted.empty() ? allowed : favoured;
  return from[random() % from.size()];
}

}  // namespace

const Tokenizer& pocket_tokenizer() {
  static const Tokenizer kTokenizer(read_vocabulary(Gguf("tests/data/pocket/pocket-Q4_K_M.gguf")));
  return kTokenizer;
}

std::string read_text(const std::string& path) { return std::string(MappedFile(path).text()); }

ChatFormat format_from_source(const std::string& source) {
  return {pocket_tokenizer(), {.chat_template = source, .stop_tokens = pocket_tokenizer().encode("<|im_end|>")}};
}

const ChatFormat& pocket_format(const std::string& name) {
  static std::map<std::string, ChatFormat> formats;
  if (!formats.contains(name)) {
    formats.emplace(name,
                    format_from_source(read_text(fmt::format("tests/data/templates/chat_template.{}.jinja", name))));
  }
  return formats.at(name);
}

std::vector<TokenId> encode_in_pieces(const std::string& text, std::uint64_t seed) {
  static const auto kByteTokens = [] {
    std::array<TokenId, 256> tokens{};
    for (TokenId token = 0; token < 256; ++token)
      tokens[static_cast<unsigned char>(pocket_tokenizer().token_bytes(token)[0])] = token;
    return tokens;
  }();
  std::mt19937_64 random(seed);
  std::vector<TokenId> tokens;
  for (const TokenId token : pocket_tokenizer().encode(text)) {
    if (pocket_tokenizer().kind(token) != TokenKind::Ordinary || random() % 3 == 0) {
      tokens.push_back(token);
      continue;
    }
    for (const char byte : pocket_tokenizer().token_bytes(token))
      tokens.push_back(kByteTokens[static_cast<unsigned char>(byte)]);
  }
  return tokens;
}

std::string describe(const Reply& reply) {
  constexpr std::array kEnds{"stop", "stop string", "calls", "length"};
  std::string text = fmt::format("[{}][{}]", reply.reasoning, reply.content);
  for (const ToolCall& call : reply.calls) text += fmt::format(" {}({})", call.name, call.arguments);
  return fmt::format("{} {}", text, kEnds[static_cast<int>(reply.end)]);
}

Reply parse_tokens(ReplyParser& parser, const std::vector<TokenId>& tokens, FinishReason reason) {
  Reply reply;
  for (const TokenId token : tokens) add_events(parser.push(std::array{GeneratedToken{.token = token}}), reply);
  add_events(parser.finish(reason), reply);
  reply.end = parser.end();
  check(reply.finished_calls == std::ssize(reply.calls) || reply.end == ReplyEnd::Length, "a call is left open");
  return reply;
}

std::vector<TokenId> allowed_tokens(Constraint& constraint) {
  std::vector<std::uint32_t> mask(kRows / 32, 0x5A5A5A5A);
  const bool masked = constraint.fill_mask(mask);
  std::vector<TokenId> allowed;
  for (TokenId token = 0; token < kRows; ++token) {
    if (!masked || ((mask[token / 32] >> (token % 32)) & 1U) != 0) allowed.push_back(token);
  }
  return allowed;
}

Reply random_reply(PreparedRequest& prepared, std::mt19937& random) {
  Constraint& constraint = *prepared.request.constraint;
  const TokenId stop = prepared.request.stop_tokens[0];
  const std::array endings{pocket_tokenizer().encode("\n</parameter>\n<parameter="),
                           pocket_tokenizer().encode("\n</parameter>\n</function>\n</tool_call>")};
  std::vector<TokenId> tokens;
  while (tokens.size() < 400 && (tokens.empty() || tokens.back() != stop)) {
    const std::vector<TokenId> allowed = allowed_tokens(constraint);
    if (random() % 8 == 0) {
      const auto stray = static_cast<TokenId>(random() % kRows);
      const bool taken = constraint.accept(stray);
      check(taken == std::ranges::binary_search(allowed, stray), "accept() disagrees with the mask");
      for (int i = 0; i < 3; ++i)
        check(constraint.accept(draw(allowed_tokens(constraint), random)), "a draft is refused");
      constraint.undo(taken ? 4 : 3);
      check(allowed_tokens(constraint) == allowed, "undo() does not restore the mask");
    }
    // Chance alone would never end a free argument.
    if (random() % 3 == 0) {
      const std::vector<TokenId>& value_end = endings[random() % endings.size()];
      const auto refused = std::ranges::find_if_not(value_end, [&](TokenId token) { return constraint.accept(token); });
      if (refused == value_end.end()) {
        tokens.insert(tokens.end(), value_end.begin(), value_end.end());
        continue;
      }
      constraint.undo(static_cast<int>(refused - value_end.begin()));
    }
    tokens.push_back(draw(allowed, random));
    check(constraint.accept(tokens.back()), "an allowed token is refused");
  }
  return parse_tokens(prepared.parser, tokens, tokens.back() == stop ? FinishReason::Stop : FinishReason::Length);
}

}  // namespace outrider
