#include "server/dialects/format_fields.h"

#include <tuple>
#include <utility>
#include <vector>

#include "chat/jinja/strings.h"
#include "server/dialects/history.h"
#include "server/dialects/sampling_fields.h"

namespace outrider {
namespace {

using Kind = ResponseFormat::Kind;

// A schema, or a word for any JSON object.
ResponseFormat read_bare_schema(const Field& field) {
  std::string schema = read_arguments(field);
  if (field.key() == "json_object" || schema == "json") return {.kind = Kind::JsonObject};
  if (!jinja::strip_left(schema).starts_with('{')) field.reject("must be a JSON schema");
  return {.kind = Kind::JsonSchema, .schema = std::move(schema)};
}

ResponseFormat read_text_format(const Field& field, Kind kind) {
  if (kind != Kind::Choice) return {.kind = kind, .schema = field.text()};
  ResponseFormat format{.kind = kind};
  for (const Field& choice : field.items()) format.choices.push_back(choice.text());
  return format;
}

}  // namespace

void read_typed_format(const Field& field, bool strict_by_default, AskedFormat& asked) {
  if (!field) return;
  const std::string type = field["type"].one_of({"text", "json_object", "json_schema"});
  const Field details = field["json_schema"] ? field["json_schema"] : field;
  const Field schema = details["schema"];
  asked.description = details["description"].text_or("");
  if (type == "text" || (type == "json_object" && !schema)) {
    asked.format = {.kind = type == "text" ? Kind::Text : Kind::JsonObject};
    return;
  }
  if (!schema.is_object()) schema.reject("must be a JSON schema");
  asked.format = {
      .kind = Kind::JsonSchema, .schema = schema.json(), .strict = details["strict"].flag_or(strict_by_default)};
}

AskedFormat read_format(const Field& body) {
  AskedFormat asked;
  ResponseFormat& format = asked.format;
  read_typed_format(body["response_format"], false, asked);
  read_typed_format(body["text"].peek("format"), false, asked);
  read_typed_format(body["output_format"], true, asked);
  read_typed_format(body["output_config"]["format"], true, asked);

  const Field vllm = body["structured_outputs"];
  for (const Field& field :
       {body["json_schema"], body["guided_json"], body["format"], vllm.peek("json"), vllm.peek("json_object")}) {
    if (!is_on(field) || (field.is_string() && field.text() == "text")) continue;
    ResponseFormat bare = read_bare_schema(field);
    if (format.kind == Kind::JsonSchema && format.schema != bare.schema) {
      field.reject("cannot be used with another schema");
    }
    format = std::move(bare);
  }
  const std::vector<std::pair<Field, Kind>> others{{find_setting(body, {"regex"}), Kind::Regex},
                                                   {body["guided_regex"], Kind::Regex},
                                                   {vllm.peek("regex"), Kind::Regex},
                                                   {body["guided_choice"], Kind::Choice},
                                                   {vllm.peek("choice"), Kind::Choice},
                                                   {find_setting(body, {"grammar"}), Kind::Gbnf},
                                                   {body["ebnf"], Kind::Gbnf},
                                                   {body["guided_grammar"], Kind::Gbnf},
                                                   {vllm.peek("grammar"), Kind::Gbnf}};
  for (const auto& [field, kind] : others) {
    if (!is_on(field)) continue;
    ResponseFormat other = read_text_format(field, kind);
    // A client that serves both old and new servers sends one thing under two names.
    if (format.kind != Kind::Text &&
        std::tie(format.kind, format.schema, format.choices) != std::tie(kind, other.schema, other.choices)) {
      field.reject("cannot be used with another schema, regex, choice or grammar");
    }
    format = std::move(other);
  }
  return asked;
}

}  // namespace outrider
