// The fields that steer the choice of tokens. Every route takes them, in the spellings of OpenAI, Anthropic, llama.cpp,
// vLLM, SGLang, LM Studio and Ollama.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "server/dialects/dialect.h"

namespace outrider {

inline constexpr std::size_t kMaxRequestFields = 1024;
inline constexpr std::size_t kMaxCacheSaltBytes = 4096;
inline constexpr std::size_t kMaxWordBytes = 65536;  // in all of bad_words, and in all the words of logit_bias
inline constexpr std::size_t kMaxStopTokens = 1024;
inline constexpr int kMaxChoicesPerPrompt = 128;
inline constexpr int kMaxChoices = 1024;  // of all of a request's prompts

// The first of these that is present, in the body or in Ollama's `options`.
Field find_setting(const Field& body, std::initializer_list<std::string_view> names);
// Whether it is anything but null, false, 0 or empty.
bool is_on(const Field& field);
// -1 gives kNoCap.
std::optional<int> read_cap(const Field& field);

// Refuses by name each field that would change the output and cannot be honoured. `honoured` has those of the
// list that this route takes after all.
using FieldNames = std::initializer_list<std::string_view>;
void refuse_unsupported(const Field& body, FieldNames honoured);
// `n`, for the routes that honour it.
int read_choice_count(const Field& body);
// Sets stop, max_tokens and token_rules.
void read_limits(const Field& body, const Tokenizer& tokenizer, Conversation& conversation);
// Sampling, the seed, the speculation override and the cache's scope.
void read_sampling(const Field& body, const ServedModel& model, Request& request);

}  // namespace outrider
