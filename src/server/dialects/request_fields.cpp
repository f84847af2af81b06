#include "server/dialects/request_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <random>
#include <set>

namespace outrider {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

// Fields of other servers that change the output. Clients often send them with the value that does nothing.
void refuse_unsupported(const Field& body) {
  static constexpr std::pair<const char*, double> kNeutralNumbers[] = {
      {"n", 1},     {"best_of", 1},        {"min_tokens", 0},      {"typical_p", 1},     {"mirostat", 0},
      {"tfs_z", 1}, {"dry_multiplier", 0}, {"xtc_probability", 0}, {"dynatemp_range", 0}};
  for (const auto& [name, neutral] : kNeutralNumbers) {
    if (body[name] && body[name].number(-kMaxInt, kMaxInt) != neutral) {
      body[name].reject("is not supported, except as " + std::to_string(static_cast<int>(neutral)));
    }
  }
  for (const char* name :
       {"suffix", "functions", "audio", "grammar", "json_schema", "guided_json", "guided_regex", "guided_choice",
        "guided_grammar", "structured_outputs", "stop_token_ids", "bad_words", "use_beam_search", "chat_template"}) {
    const std::string value = body[name].json();
    if (!value.empty() && value != "false" && value != "[]" && value != "{}" && value != "\"\"") {
      body[name].reject("is not supported");
    }
  }
}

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

void read_number(const Field& field, double least, double most, float& value) {
  if (field) value = static_cast<float>(field.number(least, most));
}

void keep_allowed_tools(const Field& allowed, Conversation& conversation) {
  std::set<std::string> names;
  for (const Field& tool : allowed["tools"].items()) {
    names.insert((tool["function"] ? tool["function"] : tool)["name"].text_or(""));
  }
  std::erase_if(conversation.tools, [&](const Tool& tool) { return !names.contains(tool.name); });
  if (allowed["mode"].text_or("auto") == "required") conversation.tool_choice.mode = ToolChoice::Mode::Required;
}

}  // namespace

void Draft::note(const std::string& text) {
  if (std::ranges::find(notes, text) == notes.end()) notes.push_back(text);
}

std::string Draft::read_part(const Field& part) {
  if (part.is_string()) return part.text();
  const std::string type = part["type"].text_or("text");
  if (type == "text" || type == "input_text" || type == "output_text" || type == "reasoning_text" ||
      type == "summary_text") {
    return part["text"].text_or("");
  }
  if (type == "refusal") return part["refusal"].text_or("");
  if (type == "tool_reference") return "[The tool " + part["tool_name"].text_or("") + " is available.]";
  if (type == "document" && part["source"]["type"].text_or("") == "text") return part["source"]["data"].text_or("");
  if (type.find("image") != std::string::npos) {
    note("an image was replaced by a placeholder: only text is read");
    return "[image omitted]";
  }
  note("a part that is not text was replaced by a placeholder");
  return "[attachment omitted]";
}

std::string Draft::read_content(const Field& content) {
  if (content.is_object()) return content["type"].is_string() ? read_part(content) : content.json();
  if (!content.is_array()) return content.text_or("");
  std::string text;
  for (const Field& part : content.items()) {
    const std::string piece = read_part(part);
    if (!text.empty() && !piece.empty()) text += '\n';
    text += piece;
  }
  return text;
}

PreparedRequest Draft::prepare(const Field& body, const ServedModel& model) const {
  if (body["ignore_eos"].flag_or(false)) body["ignore_eos"].reject("is supported only by /v1/completions");
  if (!body["add_generation_prompt"].flag_or(true)) body["add_generation_prompt"].reject("must be true");
  std::vector<std::string_view> texts;
  for (const Message& message : conversation.messages) {
    // An assistant's text may hold reasoning, which the template drops.
    if (message.role != Role::Assistant) texts.emplace_back(message.content);
  }
  refuse_far_too_long(texts, model);
  PreparedRequest prepared = model.chat->prepare(conversation, model.cancelled);
  read_sampling(body, model, prepared.request);
  prepared.notes.insert(prepared.notes.end(), notes.begin(), notes.end());
  return prepared;
}

void refuse_far_too_long(std::span<const std::string_view> texts, const ServedModel& model) {
  constexpr std::size_t kQuickBytes = 1 << 20;
  constexpr std::size_t kPieceBytes = 1 << 16;
  const auto context = static_cast<std::size_t>(model.generator->context_tokens());
  std::size_t bytes = 0;
  for (const std::string_view text : texts) bytes += text.size();
  // Prompts that fit are seldom this large, so they are seldom tokenised twice.
  if (bytes < std::max(kQuickBytes, 8 * context)) return;
  std::size_t bytes_read = 0;
  std::size_t tokens = 0;
  for (const std::string_view text : texts) {
    for (std::size_t at = 0; at < text.size(); at += kPieceBytes) {
      const std::string_view piece = text.substr(at, kPieceBytes);
      bytes_read += piece.size();
      tokens += model.chat->tokenizer().encode(piece).size();
      // The margin is for the tokens that cutting into pieces adds.
      if (tokens > context + context / 4) {
        throw FarTooLong(static_cast<int>(std::min<std::size_t>(tokens * bytes / bytes_read, kMaxInt)));
      }
    }
  }
}

void read_sampling(const Field& body, const ServedModel& model, Request& request) {
  refuse_unsupported(body);
  const Tokenizer& tokenizer = model.chat->tokenizer();
  Sampling& sampling = request.sampling = model.sampling;
  read_number(body["temperature"], 0, 100, sampling.temperature);
  read_number(body["top_p"], 0, 1, sampling.top_p);
  read_number(body["min_p"], 0, 1, sampling.min_p);
  read_number(body["presence_penalty"], -2, 2, sampling.presence_penalty);
  read_number(body["frequency_penalty"], -2, 2, sampling.frequency_penalty);
  read_number(body.any_of("repetition_penalty", "repeat_penalty"), 0.01, 100, sampling.repetition_penalty);
  if (body["top_k"]) sampling.top_k = std::max(0, body["top_k"].integer(-1, kMaxInt));
  if (sampling.top_p == 0) {  // keeps only the likeliest token
    sampling.top_p = 1;
    sampling.top_k = 1;
  }
  sampling.seed = read_seed(body["seed"]);
  for (const Field& bias : body["logit_bias"].members()) {
    TokenId token = 0;
    if (!parse_whole(bias.key(), token) || token < 0 || token >= tokenizer.size()) {
      bias.reject("is not a token id from 0 to " + std::to_string(tokenizer.size() - 1));
    }
    sampling.logit_bias.emplace_back(token, static_cast<float>(bias.number(-100, 100)));
  }
  if (body["speculation"]) {
    const std::string mode = body["speculation"].one_of({"auto", "always", "never"});
    if (mode == "always") request.speculation = SpeculationMode::Always;
    if (mode == "never") request.speculation = SpeculationMode::Never;
  }
}

std::optional<int> read_max_tokens(const Field& field, int least) {
  if (!field) return std::nullopt;
  return field.integer(least, kMaxInt);
}

std::vector<std::string> read_stop(const Field& field) {
  std::vector<std::string> stop;
  for (const Field& item : field.string_or_items()) stop.push_back(item.text());
  std::erase(stop, "");
  return stop;
}

Role read_role(const Field& field) {
  const std::string role = field.one_of({"system", "developer", "user", "assistant", "tool", "function"});
  if (role == "user") return Role::User;
  if (role == "assistant") return Role::Assistant;
  return role == "system" || role == "developer" ? Role::System : Role::Tool;
}

std::string read_effort(const Field& field) {
  return field ? field.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"}) : "";
}

void read_thinking(const Field& body, Conversation& conversation) {
  const Field thinking = body["thinking"];
  if (thinking) {
    conversation.thinking.enabled = thinking["type"].one_of({"enabled", "adaptive", "disabled"}) != "disabled";
    conversation.thinking.budget = read_max_tokens(thinking["budget_tokens"], 0);
  }
  for (const Field& flag : {body["enable_thinking"], body["reasoning"]["enabled"]}) {
    if (flag) conversation.thinking.enabled = flag.flag_or(true);
  }
  const Field kwargs = body["chat_template_kwargs"];
  if (kwargs && !kwargs.is_object()) kwargs.reject("must be an object");
  conversation.template_kwargs = kwargs.json();
}

std::string read_arguments(const Field& field) { return field.is_string() ? field.text() : field.json(); }

Tool read_tool(const Field& function, std::string_view schema_key) {
  return {.name = function["name"].text(),
          .description = function["description"].text_or(""),
          .parameters = function[schema_key].json(),
          .strict = function["strict"].flag_or(false)};
}

void read_openai_tool_choice(const Field& body, Conversation& conversation) {
  ToolChoice& choice = conversation.tool_choice;
  choice.parallel = body["parallel_tool_calls"].flag_or(true);
  const Field field = body["tool_choice"];
  if (!field) return;
  if (!field.is_object()) {
    const std::string mode = field.one_of({"auto", "none", "required"});
    if (mode == "none") choice.mode = ToolChoice::Mode::None;
    if (mode == "required") choice.mode = ToolChoice::Mode::Required;
    return;
  }
  // Chat Completions nests the details under the type's name, and Responses does not.
  const std::string type = field["type"].one_of({"function", "custom", "allowed_tools"});
  const Field details = field[type] ? field[type] : field;
  if (type == "allowed_tools") return keep_allowed_tools(details, conversation);
  choice.mode = ToolChoice::Mode::Named;
  choice.name = details["name"].text();
}

ResponseFormat read_response_format(const Field& format) {
  if (!format) return {};
  const std::string type = format["type"].one_of({"text", "json_object", "json_schema"});
  const Field schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  if (type == "text") return {};
  if (type == "json_object" && !schema) return {.kind = ResponseFormat::Kind::JsonObject};
  if (!schema.is_object()) schema.reject("must be a JSON schema");
  return {.kind = ResponseFormat::Kind::JsonSchema, .schema = schema.json()};
}

}  // namespace outrider
