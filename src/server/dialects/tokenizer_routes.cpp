#include "server/dialects/tokenizer_routes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "chat/jinja/strings.h"
#include "server/dialects/reply_json.h"
#include "server/dialects/request_fields.h"
#include "server/reply_defaults.h"
#include "text/byte_alphabet.h"
#include "text/utf8.h"

namespace outrider {
namespace {

void check_size(std::size_t bytes, const Field& field) {
  if (bytes > kMaxTokenizeBytes) field.reject(fmt::format("has more than {} MiB of text", kMaxTokenizeBytes >> 20U));
}

// The prompt that /v1/chat/completions would make of the body.
std::vector<TokenId> chat_tokens(const Field& body, const ServedModel& model) {
  ChatRequestReader reader(body, model, {"add_generation_prompt", "best_of", "n", "n_cmpl"});
  reader.history().read_messages(body["messages"]);
  reader.finish();
  try {
    return model.chat->prompt_tokens(reader.conversation());
  } catch (const FarTooLong& overflow) {
    throw estimated_overflow(kChatCompletions, overflow, model.generator->context_tokens());
  }
}

// Unlike a prompt, this may be longer than the context: clients count a text in order to cut it.
std::vector<TokenId> text_tokens(const Field& body, const Tokenizer& tokenizer) {
  const Field field = body.any_of({"content", "prompt"});
  if (!field) field.reject("is required, or else prompt or messages");
  const bool parse_special = body["parse_special"].flag_or(true);
  std::vector<TokenId> tokens;
  std::size_t bytes = 0;
  for (const Field& item : field.string_or_items()) {
    if (item.is_number()) {
      tokens.push_back(item.integer(0, tokenizer.size() - 1));
      check_size(bytes += tokenizer.token_bytes(tokens.back()).size(), field);
      continue;
    }
    const std::string text = item.text();
    check_size(bytes += text.size(), field);
    const std::vector<TokenId> own = parse_special ? tokenizer.encode(text) : tokenizer.encode_plain(text);
    tokens.insert(tokens.end(), own.begin(), own.end());
  }
  return tokens;
}

// Part of a character is a list of bytes.
std::string piece_json(TokenId token, const Tokenizer& tokenizer) {
  const std::string_view bytes = tokenizer.token_bytes(token);
  const std::vector<int> numbers(reinterpret_cast<const std::uint8_t*>(bytes.data()),
                                 reinterpret_cast<const std::uint8_t*>(bytes.data() + bytes.size()));
  return fmt::format(R"({{"id":{},"piece":{}}})", token,
                     to_valid_utf8(bytes) == bytes ? json_string(bytes) : fmt::format("[{}]", fmt::join(numbers, ",")));
}

// As in tokenizer.json.
std::string vocabulary_spelling(TokenId token, const Tokenizer& tokenizer) {
  if (tokenizer.kind(token) != TokenKind::Ordinary) return std::string(tokenizer.token_bytes(token));
  std::string letters;
  for (const unsigned char byte : tokenizer.token_bytes(token)) {
    const auto* letter = std::find(kByteOfLetter.begin() + byte, kByteOfLetter.end(), byte);
    jinja::append_character(letters, static_cast<std::int32_t>(letter - kByteOfLetter.begin()));
  }
  return letters;
}

// A tree of JSON values would take many times the memory of its text.
template <class Write>
std::string list_json(const std::vector<TokenId>& tokens, Write write) {
  std::string list = "[";
  for (const TokenId token : tokens) list.append(list.size() > 1 ? "," : "").append(write(token));
  return list + "]";
}

// Some files name no such token, but every model has one that ends its replies.
std::string eos_token(const ChatFormat& chat) {
  const ChatSettings& settings = chat.settings();
  if (!settings.eos_token.empty() || settings.stop_tokens.empty()) return settings.eos_token;
  return std::string(chat.tokenizer().token_bytes(settings.stop_tokens.front()));
}

}  // namespace

std::string tokenize(const Field& body, const ServedModel& model) {
  const Tokenizer& tokenizer = model.chat->tokenizer();
  const std::vector<TokenId> tokens = body["messages"] ? chat_tokens(body, model) : text_tokens(body, tokenizer);
  const bool with_pieces = body["with_pieces"].flag_or(false);
  const auto entry = [&](TokenId token) { return with_pieces ? piece_json(token, tokenizer) : std::to_string(token); };
  const auto spelling = [&](TokenId token) { return json_string(vocabulary_spelling(token, tokenizer)); };
  return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":{},"token_strs":{}}})", tokens.size(),
                     model.generator->context_tokens(), list_json(tokens, entry),
                     body["return_token_strs"].flag_or(false) ? list_json(tokens, spelling) : "null");
}

std::string detokenize(const Field& body, const ServedModel& model) {
  const Tokenizer& tokenizer = model.chat->tokenizer();
  const Field field = body["tokens"];
  if (!field) field.reject("is required");
  std::vector<TokenId> tokens;
  std::size_t bytes = 0;
  for (const Field& item : field.items()) {
    tokens.push_back(item.integer(0, tokenizer.size() - 1));
    check_size(bytes += tokenizer.token_bytes(tokens.back()).size(), field);
  }
  return fmt::format(R"({{"content":{0},"prompt":{0}}})", json_string(tokenizer.decode(tokens)));
}

std::string apply_template(const Field& body, const ServedModel& model) {
  return dump({{"prompt", model.chat->tokenizer().decode(chat_tokens(body, model))}});
}

std::string describe_properties(const Field& /*body*/, const ServedModel& model) {
  const ChatSettings& settings = model.chat->settings();
  const Json defaults = llama_settings(model.sampling, capped(settings.generation.max_tokens, model.defaults));
  // The name stands for the path, which is no business of a client's.
  return dump({{"default_generation_settings", {{"n_ctx", model.generator->context_tokens()}, {"params", defaults}}},
               {"total_slots", model.max_requests},
               {"model_alias", model.name},
               {"model_path", model.name},
               {"modalities", {{"vision", model.generator->sees()}, {"audio", false}}},
               {"chat_template", settings.chat_template},
               {"bos_token", settings.bos_token},
               {"eos_token", eos_token(*model.chat)},
               {"endpoint_slots", false},
               {"endpoint_props", false},
               {"endpoint_metrics", true},
               {"build_info", "outrider " OUTRIDER_VERSION},
               {"is_sleeping", false}});
}

std::string describe_tokenizer(const Field& /*body*/, const ServedModel& model) {
  const ChatSettings& settings = model.chat->settings();
  return dump({{"tokenizer_class", "PreTrainedTokenizerFast"},
               {"bos_token", string_or_null(settings.bos_token)},
               {"eos_token", string_or_null(eos_token(*model.chat))},
               {"add_bos_token", false},
               {"model_max_length", model.generator->context_tokens()},
               {"chat_template", string_or_null(settings.chat_template)}});
}

}  // namespace outrider
