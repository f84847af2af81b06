#include "server/dialects/sampling_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <random>

namespace outrider {
namespace {

constexpr double kFar = 1e300;

// Clients often send another server's field with a value that does nothing: one from `least` to `most`.
struct NeutralRange {
  const char* name;
  double least;
  double most;
};

constexpr NeutralRange kNeutralNumbers[] = {{"adaptive_target", -kFar, -1e-9},
                                            {"best_of", 1, 1},
                                            {"dry_multiplier", 0, 0},
                                            {"dynatemp_range", -kFar, 0},
                                            {"epsilon_cutoff", 0, 0},
                                            {"eta_cutoff", 0, 0},
                                            {"guidance_scale", 1, 1},
                                            {"length_penalty", 1, 1},
                                            {"min_keep", 0, 1},
                                            {"mirostat", 0, 0},
                                            {"n", 1, 1},
                                            {"n_cmpl", 1, 1},
                                            {"n_indent", 0, 0},
                                            {"n_probs", 0, 0},
                                            {"num_beams", 1, 1},
                                            {"t_max_predict_ms", -1, 0},
                                            {"tfs_z", 1, kFar},
                                            {"top_a", 0, 0},
                                            {"top_n_sigma", -kFar, 0},
                                            {"truncate_prompt_tokens", -1, -1},
                                            {"typical_p", 1, kFar},
                                            {"xtc_probability", 0, 0}};

// These do nothing while they are false, 0 or empty.
constexpr const char* kMustBeOff[] = {
    // OpenAI and Anthropic
    "audio", "background", "container", "functions", "mcp_servers", "moderation", "suffix",
    // llama.cpp
    "grammar_lazy", "grammar_triggers", "lora", "post_sampling_probs", "preserved_tokens", "reasoning_budget_end_tag",
    "reasoning_budget_end_tags", "reasoning_budget_message", "reasoning_budget_start_tag", "response_fields",
    "return_tokens",
    // vLLM
    "chat_template", "documents", "guided_whitespace_pattern", "logits_processors", "logprob_token_ids",
    "previous_input_messages", "prompt_embeds", "repetition_detection", "return_prompt_text", "return_token_ids",
    "return_token_offsets", "return_tokens_as_token_ids", "structural_tag", "use_beam_search", "vllm_xargs",
    "watermarking",
    // SGLang
    "custom_logit_processor", "custom_params", "input_ids", "lora_path", "return_hidden_states",
    "return_prompt_token_ids", "return_routed_experts", "return_sampling_mask", "session_params", "stop_regex", "task",
    "watermark",
    // LM Studio
    "integrations", "promptTemplate", "rawTools", "reasoningParsing", "structured", "toolCallStopStrings",
    // Ollama
    "context", "images", "template"};

// These ask for something even when they are empty or 0.
constexpr const char* kMustBeAbsent[] = {"compaction", "prompt_logprobs", "web_search_options"};

// What is honoured within vLLM's structured_outputs.
constexpr std::string_view kStructuredOutputs[] = {"json", "json_object", "regex", "choice", "grammar"};

template <typename Integer>
bool parse_whole(const std::string& text, Integer& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

std::uint64_t read_seed(const Field& field) {
  const std::string text = field.json();
  // A drawn seed is small enough to come back unrounded from JavaScript.
  if (text.empty() || text == "-1") return std::random_device()();
  if (std::uint64_t seed = 0; parse_whole(text, seed)) return seed;
  if (std::int64_t seed = 0; parse_whole(text, seed)) return static_cast<std::uint64_t>(seed);
  field.reject("must be a whole number of at most 64 bits");
}

std::vector<TokenId> read_tokens(const Field& field, const Tokenizer& tokenizer) {
  std::vector<TokenId> tokens;
  for (const Field& item : field.items()) tokens.push_back(item.integer(0, tokenizer.size() - 1));
  return tokens;
}

void count_word(const std::string& word, std::size_t& bytes, const Field& list) {
  bytes += word.size();
  if (bytes > kMaxWordBytes) list.reject(fmt::format("has more than {} bytes of words", kMaxWordBytes));
}

// An object, or llama.cpp's list of pairs. There a token may also be given as text, and a bias of false bans it.
void read_logit_bias(const Field& field, const Tokenizer& tokenizer, Sampling& sampling) {
  std::size_t word_bytes = 0;
  for (const Field& entry : field.is_array() ? field.items() : field.members()) {
    const std::vector<Field> pair = field.is_array() ? entry.items() : std::vector{entry, entry};
    if (pair.size() != 2) entry.reject("must be a pair of a token and its bias");
    const std::string name = field.is_object() ? entry.key() : pair[0].is_string() ? pair[0].text() : pair[0].json();
    const bool is_word =
        field.is_object() ? name.find_first_not_of("-0123456789") != std::string::npos : pair[0].is_string();
    std::vector<TokenId> tokens(1);
    if (is_word) {
      count_word(name, word_bytes, field);
      tokens = tokenizer.encode(name);
    } else if (!parse_whole(name, tokens[0]) || tokens[0] < 0 || tokens[0] >= tokenizer.size()) {
      pair[0].reject(fmt::format("is not a token id from 0 to {}", tokenizer.size() - 1));
    }
    const bool banned = pair[1].json() == "false";
    const float bias = banned ? std::numeric_limits<float>::lowest() : static_cast<float>(pair[1].number(-100, 100));
    for (const TokenId token : tokens) sampling.logit_bias.emplace_back(token, bias);
  }
}

void read_sampler_list(const Field& field, Sampling& sampling) {
  if (!field) return;
  std::vector<std::string> names;
  if (field.is_string()) {
    for (const char letter : field.text().substr(0, 64)) names.emplace_back(1, letter);
  } else {
    for (const Field& name : field.items()) names.push_back(name.text());
  }
  if (!keep_samplers(names, sampling)) field.reject("is not supported in this order");
}

// The engine's penalties look at the whole text, and at every token.
void read_penalty_window(const Field& body, int context_tokens, Sampling& sampling) {
  const Field field = find_setting(body, {"repeat_last_n"});
  const int window = read_cap(field).value_or(kNoCap);
  if (window == 0) turn_off_penalties(sampling);
  if (!has_penalties(sampling)) return;
  if (window < context_tokens)
    field.reject("is not supported with a penalty, except as -1 (the whole text) or 0 (off)");
  if (const Field newline = find_setting(body, {"penalize_newline", "penalize_nl"}); !newline.flag_or(true)) {
    newline.reject("is not supported with a penalty, except as true");
  }
}

std::string read_cache_salt(const Field& body) {
  std::string scope;
  for (const char* name : {"cache_salt", "extra_key"}) {
    const std::string salt = body[name].text_or("");
    if (salt.size() > kMaxCacheSaltBytes) body[name].reject(fmt::format("has more than {} bytes", kMaxCacheSaltBytes));
    if (!salt.empty()) scope += fmt::format("{}{}:{}", name[0], salt.size(), salt);
  }
  return scope;
}

}  // namespace

Field find_setting(const Field& body, std::initializer_list<std::string_view> names) {
  const Field found = body.any_of(names);
  const Field options = body["options"];
  return found || !options.is_object() ? found : options.any_of(names);
}

bool is_on(const Field& field) {
  if (field.is_array() || field.is_object()) return field.size() > 0;
  if (field.is_number()) return field.number(-kFar, kFar) != 0;
  return field.is_string() ? !field.text().empty() : field.flag_or(false);
}

std::optional<int> read_cap(const Field& field) {
  if (!field) return std::nullopt;
  const double value = field.number(-kFar, kFar);
  // Ollama's -2 fills the context.
  if (value == -1 || (value == -2 && field.key() == "num_predict")) return kNoCap;
  if (value < 0 || value > kNoCap) field.reject(fmt::format("must be from 1 to {}, or 0, or -1 for no cap", kNoCap));
  return field.integer(0, kNoCap);
}

void refuse_unsupported(const Field& body, FieldNames honoured) {
  // Each look-up reads through them all.
  for (const Field& object : {body, body["options"]}) {
    if (object.is_object() && object.size() > kMaxRequestFields) {
      throw ApiError(400, fmt::format("the request has more than {} fields or options", kMaxRequestFields),
                     "invalid_value");
    }
  }
  const auto is_honoured = [&](std::string_view name) { return std::ranges::count(honoured, name) > 0 && body[name]; };
  for (const auto& [name, least, most] : kNeutralNumbers) {
    if (is_honoured(name)) continue;
    const Field field = find_setting(body, {name});
    if (const double value = field ? field.number(-kFar, kFar) : least; value < least || value > most) {
      field.reject(fmt::format("is not supported, except as {}", least == -kFar ? std::floor(most) : least));
    }
  }
  const auto refuse_if = [](bool asked, const Field& field) {
    if (asked) field.reject("is not supported");
  };
  for (const char* name : kMustBeOff) {
    refuse_if(!is_honoured(name) && is_on(find_setting(body, {name})), find_setting(body, {name}));
  }
  for (const char* name : kMustBeAbsent) refuse_if(static_cast<bool>(body[name]), body[name]);
  refuse_if(body["function_call"].is_object(), body["function_call"]);
  refuse_if(body["thread"].peek_text("type") == "continue", body["thread"]);
  refuse_if(body["reasoning"].peek_text("mode") == "pro", body["reasoning"].peek("mode"));
  for (const char* name : {"skip_special_tokens", "separate_reasoning"}) {
    if (!body[name].flag_or(true)) body[name].reject("is not supported, except as true");
  }
  for (const Field& modality : body["modalities"].items()) static_cast<void>(modality.one_of({"text"}));
  if (const Field format = body["reasoning_format"]) static_cast<void>(format.one_of({"auto", "deepseek", "parsed"}));
  if (!is_on(body["structured_outputs"])) return;
  for (const Field& option : body["structured_outputs"].members()) {
    refuse_if(is_on(option) && std::ranges::count(kStructuredOutputs, option.key()) == 0, option);
  }
}

int read_choice_count(const Field& body) {
  const Field field = body.any_of({"n", "n_cmpl"});
  const int count = field ? field.integer(1, kMaxChoicesPerPrompt) : 1;
  if (const Field drawn = body["best_of"]; drawn && drawn.integer(1, kNoCap) > count) {
    drawn.reject("is not supported above n");
  }
  return count;
}

void read_limits(const Field& body, const Tokenizer& tokenizer, Conversation& conversation) {
  for (const char* name : {"stop", "stop_sequences", "stopStrings"}) {
    for (const Field& item : find_setting(body, {name}).string_or_items()) conversation.stop.push_back(item.text());
  }
  std::erase(conversation.stop, "");
  conversation.max_tokens = read_cap(find_setting(body, {"max_completion_tokens", "max_output_tokens", "max_tokens",
                                                         "n_predict", "num_predict", "max_new_tokens", "maxTokens"}));
  if (body["prompt_cache_options"]["prewarm"].flag_or(false) || !body["generate"].flag_or(true))
    conversation.max_tokens = 0;

  TokenRules& rules = conversation.token_rules;
  rules.stop_tokens = read_tokens(body["stop_token_ids"], tokenizer);
  if (rules.stop_tokens.size() > kMaxStopTokens)
    body["stop_token_ids"].reject(fmt::format("has more than {} ids", kMaxStopTokens));
  rules.ignore_eos = body["ignore_eos"].flag_or(false);
  if (const Field least = body.any_of({"min_tokens", "min_new_tokens"})) rules.min_tokens = least.integer(0, kNoCap);
  if (const Field length = body["no_repeat_ngram_size"]) rules.no_repeat_ngram = length.integer(0, 64);
  rules.allowed = read_tokens(body["allowed_token_ids"], tokenizer);
  std::size_t word_bytes = 0;
  for (const Field& item : body["bad_words"].items()) {
    std::string word = item.text();
    count_word(word, word_bytes, body["bad_words"]);
    word.erase(0, word.find_first_not_of(' '));
    // A word has other tokens after a space than at the start of a line.
    if (!word.empty()) rules.banned.insert(rules.banned.end(), {tokenizer.encode(word), tokenizer.encode(" " + word)});
  }
}

void read_sampling(const Field& body, const ServedModel& model, Request& request) {
  Sampling& sampling = request.sampling = model.sampling;
  const auto read = [&](std::initializer_list<std::string_view> names, double least, double most, float& value) {
    if (const Field field = find_setting(body, names)) value = static_cast<float>(field.number(least, most));
  };
  read({"temperature"}, 0, 100, sampling.temperature);
  read({"top_p", "topPSampling"}, 0, 1, sampling.top_p);
  read({"min_p", "minPSampling"}, 0, 1, sampling.min_p);
  read({"presence_penalty"}, -2, 2, sampling.presence_penalty);
  read({"frequency_penalty"}, -2, 2, sampling.frequency_penalty);
  read({"repetition_penalty", "repeat_penalty", "repeatPenalty"}, 0.01, 100, sampling.repetition_penalty);
  if (const Field top_k = find_setting(body, {"top_k", "topKSampling"}))
    sampling.top_k = std::max(0, top_k.integer(-1, kNoCap));
  read_sampler_list(body["samplers"], sampling);
  read_penalty_window(body, model.generator->context_tokens(), sampling);
  if (!body["do_sample"].flag_or(true)) sampling.temperature = 0;
  if (sampling.top_p == 0) {  // keeps only the likeliest token
    sampling.top_p = 1;
    sampling.top_k = 1;
  }
  sampling.seed = read_seed(find_setting(body, {"seed"}));
  read_logit_bias(body["logit_bias"], model.chat->tokenizer(), sampling);
  if (body["speculation"]) {
    const std::string mode = body["speculation"].one_of({"auto", "always", "never"});
    if (mode == "always") request.speculation = SpeculationMode::Always;
    if (mode == "never") request.speculation = SpeculationMode::Never;
  }
  request.cache_scope = read_cache_salt(body);
}

}  // namespace outrider
