// Reads a request's JSON. Unlike a general JSON value it keeps key order and the spelling of numbers, which decide a
// prompt's tokens, and whatever is wrong becomes a 400 that names the field.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace outrider {

inline constexpr std::size_t kMaxJsonDepth = 128;
inline constexpr std::size_t kMaxJsonValues = 1'000'000;

struct JsonNode {
  enum class Kind : std::uint8_t { Null, Boolean, Number, String, Array, Object };
  Kind kind = Kind::Null;
  std::string key;   // within an object
  std::string text;  // a string's value, or the spelling of another scalar
  std::vector<JsonNode> children;
};

// The body must be an object.
JsonNode parse_request_json(std::string body);

// In quotes, with escapes.
std::string json_string(std::string_view text);

// A place in a parsed request, which must outlive it. Null counts as absent, and so does all that lies under it.
class Field {
 public:
  explicit Field(const JsonNode& root) : Field(&root, &root) {}

  explicit operator bool() const { return !is(JsonNode::Kind::Null); }
  [[nodiscard]] bool is_string() const { return is(JsonNode::Kind::String); }
  [[nodiscard]] bool is_number() const { return is(JsonNode::Kind::Number); }
  [[nodiscard]] bool is_array() const { return is(JsonNode::Kind::Array); }
  [[nodiscard]] bool is_object() const { return is(JsonNode::Kind::Object); }

  [[nodiscard]] Field operator[](std::string_view key) const;
  // The first of these keys that is present.
  [[nodiscard]] Field any_of(std::initializer_list<std::string_view> keys) const;
  // For JSON of any shape: absent or empty, where the others would refuse.
  [[nodiscard]] Field peek(std::string_view key) const;
  [[nodiscard]] std::string_view peek_text(std::string_view key) const;
  [[nodiscard]] std::size_t size() const { return *this ? node_->children.size() : 0; }
  [[nodiscard]] std::vector<Field> items() const;
  // Takes a lone string as an array of one.
  [[nodiscard]] std::vector<Field> string_or_items() const;
  [[nodiscard]] std::vector<Field> members() const;
  [[nodiscard]] const std::string& key() const { return node_->key; }

  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string text_or(std::string_view fallback) const;
  [[nodiscard]] std::string one_of(std::initializer_list<std::string_view> choices) const;
  [[nodiscard]] bool flag_or(bool fallback) const;
  [[nodiscard]] double number(double least, double most) const;
  [[nodiscard]] int integer(int least, int most) const;
  // Empty if absent.
  [[nodiscard]] std::string json() const;

  // As in messages[0].content.
  [[nodiscard]] std::string path() const;
  // `why` follows the field's name: "must be a string".
  [[noreturn]] void reject(std::string_view why) const;

 private:
  Field(const JsonNode* root, const JsonNode* node, std::string missing = {});
  [[nodiscard]] bool is(JsonNode::Kind kind) const;
  [[nodiscard]] const JsonNode* find(std::string_view key) const;
  void expect(JsonNode::Kind kind, std::string_view name) const;
  [[nodiscard]] std::vector<Field> children(JsonNode::Kind kind, std::string_view name) const;

  const JsonNode* root_;
  const JsonNode* node_;  // or the nearest ancestor that exists
  std::string missing_;   // the path from that ancestor
};

}  // namespace outrider
