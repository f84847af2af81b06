// The parts of a reply that the dialects spell alike.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/dialects/dialect.h"

namespace outrider {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8 become U+FFFD.
std::string dump(const Json& value);
Json string_or_null(const std::string& text);
std::string data_event(const Json& data);
// An event named by its own "type".
std::string typed_event(const Json& data);

std::string unique_id(std::string_view prefix);
std::int64_t unix_seconds();

// The raw text of a custom tool's call.
std::string custom_input(const std::string& arguments);

struct JoinedEvent {
  ReplyEvent event;
  std::span<const ReplyEvent> pieces;
};
// Joins neighbouring pieces of the same text, so that an engine update makes as few events as can be.
std::vector<JoinedEvent> join_pieces(std::span<const ReplyEvent> events);

// Adds `speculation`, `timings`, `seed` and any `warnings`.
void add_diagnostics(Json& reply, const Outcome& outcome);

// Sampling and the output cap under llama.cpp's names.
Json llama_settings(const Sampling& sampling, std::optional<int> max_tokens);

// JSON has no infinity.
double finite_logprob(float logprob);
// Appends to an array of {token, logprob, bytes, top_logprobs}.
void append_logprobs(Json& entries, std::span<const GeneratedToken> tokens, const Tokenizer& tokenizer);

}  // namespace outrider
