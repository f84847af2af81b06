#include "server/request_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>

#include "chat/jinja/print.h"
#include "server/api_error.h"
#include "text/utf8.h"

namespace outrider {
namespace {

using Kind = JsonNode::Kind;

// The library refuses a number that overflows its float, so that is the widest there is.
using WideJson =
    nlohmann::basic_json<std::map, std::vector, std::string, bool, std::int64_t, std::uint64_t, long double>;

ApiError bad_json(const std::string& message) { return {400, message, "invalid_json"}; }

// The library reads a string at a few nanoseconds a byte, and clients send every image again in each turn. So long
// strings that need no decoding are taken out of the body, and put back into the tree.
struct LiftedString {
  std::size_t ordinal = 0;  // among the body's strings and keys
  std::size_t place = 0;    // in what is left of the body
  std::string text;
};

bool is_plain_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](unsigned char c) { return c >= ' ' && c < 0x80 && c != '\\'; });
}

std::vector<LiftedString> lift_long_strings(std::string& body) {
  constexpr std::size_t kLong = 4096;
  constexpr auto kNowhere = std::string::npos;
  std::vector<LiftedString> lifted;
  std::string rest;
  std::size_t copied = 0;
  for (std::size_t open = body.find('"'), ordinal = 0; open != kNowhere; ++ordinal) {
    std::size_t close = body.find('"', open + 1);
    // An odd number of backslashes escapes a quote.
    while (close != kNowhere && (close - body.find_last_not_of('\\', close - 1)) % 2 == 0) {
      close = body.find('"', close + 1);
    }
    if (close == kNowhere) break;
    const std::string_view text(&body[open + 1], close - open - 1);
    if (text.size() >= kLong && is_plain_ascii(text)) {
      rest.append(body, copied, open + 1 - copied);
      lifted.push_back({ordinal, rest.size(), std::string(text)});
      copied = close;
    }
    open = body.find('"', close + 1);
  }
  if (!lifted.empty()) body = std::move(rest.append(body, copied));
  return lifted;
}

class TreeBuilder final : public nlohmann::json_sax<WideJson> {
 public:
  explicit TreeBuilder(std::vector<LiftedString> lifted) : lifted_(std::move(lifted)) {}

  JsonNode take() { return std::move(root_); }

  bool null() override { return scalar(Kind::Null, "null"); }
  bool boolean(bool value) override { return scalar(Kind::Boolean, value ? "true" : "false"); }
  bool number_integer(std::int64_t value) override {  // only for a number with a minus
    return scalar(Kind::Number, value == 0 ? "-0" : std::to_string(value));
  }
  bool number_unsigned(std::uint64_t value) override { return scalar(Kind::Number, std::to_string(value)); }
  bool number_float(long double, const std::string& spelling) override { return scalar(Kind::Number, spelling); }
  bool string(std::string& value) override { return scalar(Kind::String, restored(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_object(std::size_t) override { return open(Kind::Object); }
  bool start_array(std::size_t) override { return open(Kind::Array); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool key(std::string& name) override {
    key_ = restored(name);
    return true;
  }

  bool parse_error(std::size_t position, const std::string&, const WideJson::exception& error) override {
    // The library's message begins with its own error id and may end by quoting any amount of the body.
    std::string_view why = error.what();
    why = why.substr(0, std::min(why.find("; last read"), why.find(" parsing '")));
    const std::size_t dash = why.find(" - ");
    why.remove_prefix(dash == std::string_view::npos ? why.find(' ') + 1 : dash + 3);
    std::size_t skipped = restored_bytes_;
    if (next_ < lifted_.size() && lifted_[next_].place < position) skipped += lifted_[next_].text.size();
    throw bad_json(fmt::format("the request body is not valid JSON: {} at byte {}", why, position + skipped));
  }

 private:
  std::string restored(std::string& parsed) {
    const std::size_t ordinal = strings_++;
    if (next_ == lifted_.size() || lifted_[next_].ordinal != ordinal) return std::move(parsed);
    restored_bytes_ += lifted_[next_].text.size();
    return std::move(lifted_[next_++].text);
  }
  JsonNode& add(Kind kind) {
    if (++values_ > kMaxJsonValues) {
      throw bad_json(fmt::format("the request body holds more than {} JSON values", kMaxJsonValues));
    }
    JsonNode& node = open_.empty() ? root_ : open_.back()->children.emplace_back();
    node.kind = kind;
    node.key = std::exchange(key_, {});
    return node;
  }
  bool scalar(Kind kind, std::string text) {
    add(kind).text = std::move(text);
    return true;
  }
  bool open(Kind kind) {
    if (open_.size() == kMaxJsonDepth) {
      throw bad_json(fmt::format("the request body nests deeper than {} levels", kMaxJsonDepth));
    }
    open_.push_back(&add(kind));
    return true;
  }

  std::vector<LiftedString> lifted_;
  std::size_t next_ = 0;  // of those
  std::size_t strings_ = 0;
  std::size_t restored_bytes_ = 0;
  JsonNode root_;
  std::vector<JsonNode*> open_;
  std::string key_;
  std::size_t values_ = 0;
};

void write(const JsonNode& node, std::string& out) {
  if (node.kind != Kind::Array && node.kind != Kind::Object) {
    out += node.kind == Kind::String ? json_string(node.text) : node.text;
    return;
  }
  out += node.kind == Kind::Array ? '[' : '{';
  for (const JsonNode& child : node.children) {
    if (&child != node.children.data()) out += ',';
    if (node.kind == Kind::Object) out += json_string(child.key) + ':';
    write(child, out);
  }
  out += node.kind == Kind::Array ? ']' : '}';
}

// Searching only when a message needs the path spares every field from carrying one.
bool find_path(const JsonNode& node, const JsonNode* wanted, std::string& path) {
  if (&node == wanted) return true;
  for (const JsonNode& child : node.children) {
    if (!find_path(child, wanted, path)) continue;
    path.insert(0, node.kind == Kind::Array ? fmt::format("[{}]", &child - node.children.data())
                                            : "." + child.key.substr(0, 64));
    return true;
  }
  return false;
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string out = "\"";
  jinja::append_json_escaped(out, text);
  out += '"';
  return out;
}

JsonNode parse_request_json(std::string body) {
  if (body.starts_with("\xff\xfe") || body.starts_with("\xfe\xff")) {
    throw bad_json("the request body is UTF-16; send it as UTF-8");
  }
  // JavaScript clients cut strings in the middle of an emoji, and would then resend a refused history for ever.
  replace_lone_surrogates(body);
  TreeBuilder builder(lift_long_strings(body));
  WideJson::sax_parse(body, &builder);
  JsonNode root = builder.take();
  if (root.kind != Kind::Object) throw bad_json("the request body must be a JSON object");
  return root;
}

Field::Field(const JsonNode* root, const JsonNode* node, std::string missing)
    : root_(root), node_(node), missing_(std::move(missing)) {}

bool Field::is(Kind kind) const { return (missing_.empty() ? node_->kind : Kind::Null) == kind; }

void Field::expect(Kind kind, std::string_view name) const {
  if (!is(kind)) reject(*this ? fmt::format("must be {}", name) : "is required");
}

const JsonNode* Field::find(std::string_view key) const {
  if (!is_object()) return nullptr;
  for (const JsonNode& child : std::views::reverse(node_->children)) {
    if (child.key == key) return &child;
  }
  return nullptr;
}

Field Field::operator[](std::string_view key) const {
  if (*this) expect(Kind::Object, "an object");
  return peek(key);
}

Field Field::peek(std::string_view key) const {
  const JsonNode* child = find(key);
  return child != nullptr ? Field(root_, child) : Field(root_, node_, missing_ + "." + std::string(key));
}

std::string_view Field::peek_text(std::string_view key) const {
  const JsonNode* child = find(key);
  return child != nullptr && child->kind == Kind::String ? child->text : std::string_view();
}

Field Field::any_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (const JsonNode* child = find(key); child != nullptr && child->kind != Kind::Null) return {root_, child};
  }
  return (*this)[*keys.begin()];
}

std::vector<Field> Field::children(Kind kind, std::string_view name) const {
  std::vector<Field> fields;
  if (!*this) return fields;
  expect(kind, name);
  fields.reserve(node_->children.size());
  for (const JsonNode& child : node_->children) fields.push_back({root_, &child});
  return fields;
}

std::vector<Field> Field::items() const { return children(Kind::Array, "an array"); }
std::vector<Field> Field::string_or_items() const {
  return is_string() ? std::vector{*this} : children(Kind::Array, "a string or an array");
}
std::vector<Field> Field::members() const { return children(Kind::Object, "an object"); }

std::string Field::text() const {
  expect(Kind::String, "a string");
  return node_->text;
}

std::string Field::text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }

std::string Field::one_of(std::initializer_list<std::string_view> choices) const {
  if (!is_string() || std::ranges::find(choices, node_->text) == choices.end()) {
    reject(fmt::format("must be one of: {}", fmt::join(choices, ", ")));
  }
  return node_->text;
}

bool Field::flag_or(bool fallback) const {
  if (!*this) return fallback;
  expect(Kind::Boolean, "true or false");
  return node_->text == "true";
}

double Field::number(double least, double most) const {
  expect(Kind::Number, "a number");
  long double value = 0;
  std::from_chars(node_->text.data(), node_->text.data() + node_->text.size(), value);
  if (static_cast<double>(value) < least || static_cast<double>(value) > most)
    reject(fmt::format("must be from {} to {}", least, most));
  return static_cast<double>(value);
}

int Field::integer(int least, int most) const {
  const double value = number(least, most);
  if (value != std::floor(value)) reject("must be a whole number");
  return static_cast<int>(value);
}

std::string Field::json() const {
  std::string out;
  if (*this) write(*node_, out);
  return out;
}

std::string Field::path() const {
  std::string path = missing_;
  find_path(*root_, node_, path);
  return path.erase(0, 1);
}

void Field::reject(std::string_view why) const {
  const std::string name = path();
  throw ApiError(400, fmt::format("{} {}", name, why), "invalid_value", name);
}

}  // namespace outrider
