#include "chat/grammar/reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace outrider::grammar {
namespace {

using Kind = Frame::Kind;
using Place = Frame::Place;

constexpr int kWorkPerStep = 8;

void add(Readings& out, Frame frame) {
  if (out.size() < kMaxReadings) out.push_back(std::move(frame));
}

Frame moved_to(Frame frame, Place place) {
  frame.place = place;
  frame.spaces = 0;
  return frame;
}

std::shared_ptr<const Frame> beneath(Frame frame) { return std::make_shared<const Frame>(std::move(frame)); }

TextCursor start_of(const TextRule& rule) { return {.end = rule.listed ? static_cast<int>(rule.words.size()) : 0}; }

// A value's frame before its first byte, with no parent yet.
Frame frame_for(const Shape& shape, int levels) {
  constexpr std::array kKinds{Kind::Word, Kind::Number, Kind::String, Kind::Array, Kind::Object};
  const bool is_text = shape.kind == Shape::Kind::Word || shape.kind == Shape::Kind::String;
  return {.shape = &shape,
          .rule = is_text ? &shape.text : nullptr,
          .kind = kKinds[static_cast<std::size_t>(shape.kind)],
          .levels = levels - 1,
          .cursor = is_text ? start_of(shape.text) : TextCursor()};
}

bool is_key(const Frame& frame) { return frame.kind == Kind::Key || frame.kind == Kind::TagKey; }
bool wants_unique(const Frame& owner) { return owner.kind == Kind::Array && owner.shape->unique; }
bool can_close(const Frame& frame) {
  return frame.count >= frame.shape->least && frame.required_seen == frame.shape->required;
}
bool has_room_for_optional(const Frame& object) {
  return object.count + object.shape->required - object.required_seen < object.shape->most;
}

NodeId next_item(const Frame& array) {
  return array.count < std::ssize(array.shape->children) ? array.shape->children[array.count] : array.shape->rest;
}

// After a value in JSON, an argument has nothing left but its ending.
const TextRule& no_text() {
  static const TextRule kRule{.listed = true, .words = {U""}};
  return kRule;
}

// At the start of a call's first argument, the readings for which it is not a string.
Readings json_readings(const Grammar& grammar, std::string_view tool, std::string_view key) {
  Reader reader(grammar);
  Readings readings = reader.read(reader.start(), fmt::format("\n<function={}>\n<parameter={}>\n", tool, key));
  std::erase_if(readings, [](const Frame& value) { return value.kind != Kind::Value; });
  return readings;
}

}  // namespace

Frame Reader::start() const {
  if (const std::optional<TextRule>& rule = grammar_.bare_answer) {
    return {.rule = &*rule, .parent = beneath({}), .kind = Kind::Word, .cursor = start_of(*rule)};
  }
  if (grammar_.tools.empty()) return {.parent = beneath({}), .kind = Kind::Value, .child = grammar_.answer};
  return {.rule = &grammar_.tool_names,
          .parent = beneath({}),
          .kind = Kind::ToolName,
          .expected = grammar_.json_calls ? kJsonCallOpening : "\n<function=",
          .cursor = start_of(grammar_.tool_names)};
}

void Reader::step(const Frame& frame, char byte, Readings& out) {
  work_.add(kWorkPerStep);
  if (!frame.expected.empty()) {
    if (byte != frame.expected[0]) return;
    Frame next = frame;
    next.expected.remove_prefix(1);
    return add(out, std::move(next));
  }
  switch (frame.kind) {
    case Kind::End:
      return;
    case Kind::Value:
      return begin_value(frame.child, frame, byte, out);
    case Kind::Array:
      return step_array(frame, byte, out);
    case Kind::Object:
      return step_object(frame, byte, out);
    case Kind::Arguments:
      return step_arguments(frame, byte, out);
    case Kind::Number:
      return step_number(frame, byte, out);
    case Kind::RawString:
      return step_raw_string(frame, byte, out);
    default:
      return step_text(frame, byte, out);
  }
}

Readings Reader::read(const Frame& frame, std::string_view bytes) {
  Readings readings{frame};
  for (Readings next; !bytes.empty() && !readings.empty(); bytes.remove_prefix(1)) {
    next.clear();
    for (const Frame& reading : readings) step(reading, bytes[0], next);
    readings.swap(next);
  }
  return readings;
}

bool Reader::may_end(const Frame& frame) {
  if (frame.kind == Kind::End) return frame.expected.empty();
  if (frame.parent->kind != Kind::End) return false;
  if (frame.kind == Kind::Number) return frame.shape->number.allows(frame.digits);
  return frame.kind == Kind::Word && frame.spelling.between_characters() && scope_of(frame).may_end(frame.cursor);
}

bool Reader::fits(NodeId node, const Frame& owner) const { return grammar_.nodes[node].depth <= owner.levels; }

// Between tags, models also write lists and objects as Python does.
bool Reader::is_quote(char byte) const {
  return byte == '"' || (byte == '\'' && !grammar_.tools.empty() && !grammar_.json_calls);
}

TextScope Reader::scope_in(const Frame& frame, const Frame& owner) {
  TextScope scope{.rule = *frame.rule, .work = work_};
  if (is_key(frame) && frame.rule->listed) {
    // An answer keeps its required keys in the schema's order, since that is the order in which the model should think.
    scope.allows_word = [this, &owner](int key) {
      if ((owner.seen && (*owner.seen)[key]) || !fits(owner.shape->children[key], owner)) return false;
      const int turn = owner.shape->turns[key];
      return turn < 0 ? has_room_for_optional(owner) : turn == owner.required_seen || !grammar_.tools.empty();
    };
  } else if (is_key(frame) || wants_unique(owner)) {
    scope.remembered = true;
    scope.written = owner.written.get();
  }
  return scope;
}

bool Reader::is_alive(const Frame& scalar, const Frame& owner) {
  if (scalar.kind == Kind::Number) return can_be_new_number(scalar.shape->number, scalar.digits, owner);
  return scalar.rule == nullptr || scope_in(scalar, owner).is_alive(scalar.cursor);
}

bool Reader::is_new_number(const NumberRule& rule, const std::string& digits, const Frame& owner) {
  if (!rule.allows(digits)) return false;
  if (!wants_unique(owner)) return true;
  const TextScope scope{.rule = no_text(), .work = work_, .written = owner.written.get()};
  return !scope.was_written(to_characters(Decimal(digits).canonical()));
}

bool Reader::can_be_new_number(const NumberRule& rule, const std::string& digits, const Frame& owner) {
  // At the start of an exponent, each that may follow is tried.
  const bool tries_exponents =
      digits.size() > 1 && (digits.back() < '0' || digits.back() > '9') && digits.back() != '.';
  work_.add((tries_exponents ? 2000 : 50) + std::ssize(digits));
  if (!rule.allows_prefix(digits)) return false;
  if (!wants_unique(owner) || !owner.written || !rule.digits_only() || is_new_number(rule, digits, owner)) return true;
  return std::ranges::any_of(std::string_view("0123456789-"),
                             [&](char next) { return can_be_new_number(rule, digits + next, owner); });
}

void Reader::begin_value(NodeId node, const Frame& owner, char byte, Readings& out) {
  const bool is_argument = owner.kind == Kind::Value && owner.parent->kind == Kind::RawString;
  const Shape::Kind wanted = byte == '{'      ? Shape::Kind::Object
                             : byte == '['    ? Shape::Kind::Array
                             : is_quote(byte) ? Shape::Kind::String
                                              : Shape::Kind::Word;
  if (wanted == Shape::Kind::String && is_argument) return;
  if (wanted == Shape::Kind::Word && std::string_view("-0123456789tfnTFN").find(byte) == std::string_view::npos) return;
  std::shared_ptr<const Frame> parent = owner.kind == Kind::Value ? owner.parent : nullptr;
  for (const Shape& shape : grammar_.nodes[node].shapes) {
    work_.add(1);
    if ((shape.kind == Shape::Kind::Number ? Shape::Kind::Word : shape.kind) != wanted || shape.depth > owner.levels) {
      continue;
    }
    if (!parent) {
      Frame after = moved_to(owner, Place::AfterValue);
      after.count += owner.kind == Kind::Array ? 1 : 0;
      parent = beneath(std::move(after));
    }
    work_.add(kWorkPerStep);
    Frame value = frame_for(shape, owner.levels);
    value.parent = parent;
    if (wanted == Shape::Kind::Word) {
      step(value, byte, out);
    } else if (is_alive(value, *parent)) {
      value.quote = wanted == Shape::Kind::String ? byte : '\0';
      add(out, std::move(value));
    }
  }
}

// `next` has been read already, and belongs to the frame beneath.
void Reader::end_value(const Frame& frame, const std::u32string& text, std::string_view next, Readings& out) {
  Frame owner = *frame.parent;
  if (wants_unique(owner)) owner.written = std::make_shared<const Written>(text, owner.written);
  for (Frame& reading : read(owner, next)) add(out, std::move(reading));
}

bool Reader::step_space(const Frame& frame, char byte, Readings& out) {
  if (byte != ' ' && byte != '\n' && byte != '\t' && byte != '\r') return false;
  work_.add(kWorkPerStep);
  if (frame.spaces < kMaxSpaces && out.size() < kMaxReadings) ++out.emplace_back(frame).spaces;
  return true;
}

bool Reader::can_add_item(const Frame& array) {
  if (array.count >= array.shape->most || !fits(next_item(array), array)) return false;
  return !array.shape->unique || std::ranges::any_of(grammar_.nodes[next_item(array)].shapes, [&](const Shape& item) {
    return is_alive(frame_for(item, array.levels), array);
  });
}

void Reader::step_array(const Frame& frame, char byte, Readings& out) {
  if (step_space(frame, byte, out)) return;
  if (byte == ']') {
    if (frame.place != Place::AfterComma && can_close(frame)) end_value(frame, {}, {}, out);
  } else if (frame.place == Place::AfterValue) {
    if (byte == ',' && can_add_item(frame)) add(out, moved_to(frame, Place::AfterComma));
  } else if (frame.count < frame.shape->most) {
    begin_value(next_item(frame), frame, byte, out);
  }
}

// A frame, with no parent yet, for each kind of key that may come next.
Readings Reader::keys_of(const Frame& object) {
  Readings keys;
  const auto offer = [&](const TextRule& rule, NodeId value) {
    work_.add(kWorkPerStep);
    Frame key{.rule = &rule,
              .kind = object.kind == Kind::Object ? Kind::Key : Kind::TagKey,
              .child = value,
              .cursor = start_of(rule)};
    if (is_alive(key, object)) keys.push_back(std::move(key));
  };
  offer(object.shape->text, kNothing);
  // Nothing else would lead a model that invents keys to those that it still owes.
  const int allowance = grammar_.tools.empty() ? 0 : kMaxEarlyUnlistedKeys;
  if (object.required_seen < object.shape->required && object.unlisted >= allowance) return keys;
  for (const Shape::OtherKeys& other : object.shape->others) {
    if (has_room_for_optional(object) && fits(other.value, object)) offer(other.keys, other.value);
  }
  return keys;
}

void Reader::begin_key(const Frame& object, char quote, Readings& out) {
  const std::shared_ptr<const Frame> parent = beneath(moved_to(object, Place::AfterKey));
  for (Frame& key : keys_of(object)) {
    key.parent = parent;
    key.quote = quote;
    if (key.kind == Kind::TagKey) key.expected = "arameter=";
    add(out, std::move(key));
  }
}

void Reader::end_key(const Frame& key, Readings& out) {
  Frame object = *key.parent;
  ++object.count;
  if (key.rule->listed) {
    const int index = key.cursor.state;
    auto seen = object.seen ? *object.seen : std::vector<bool>(key.rule->words.size());
    seen[index] = true;
    object.seen = std::make_shared<const std::vector<bool>>(std::move(seen));
    object.required_seen += object.shape->turns[index] >= 0 ? 1 : 0;
    object.child = object.shape->children[index];
  } else {
    object.written = std::make_shared<const Written>(key.cursor.text, object.written);
    object.child = key.child;
    ++object.unlisted;
  }
  object.kind == Kind::Object ? add(out, std::move(object)) : begin_argument(object, out);
}

void Reader::step_object(const Frame& frame, char byte, Readings& out) {
  if (step_space(frame, byte, out)) return;
  if (frame.place == Place::AfterColon) return begin_value(frame.child, frame, byte, out);
  if (frame.place == Place::AfterKey) {
    if (byte == ':') add(out, moved_to(frame, Place::AfterColon));
  } else if (byte == '}') {
    if (frame.place != Place::AfterComma && can_close(frame)) end_value(frame, {}, {}, out);
  } else if (frame.place == Place::AfterValue) {
    if (byte == ',' && !keys_of(frame).empty()) add(out, moved_to(frame, Place::AfterComma));
  } else if (is_quote(byte)) {
    begin_key(frame, byte, out);
  }
}

void Reader::step_arguments(const Frame& frame, char byte, Readings& out) {
  if (frame.place != Place::InTag) {
    if (byte == '<') add(out, moved_to(frame, Place::InTag));
  } else if (byte == 'p') {
    begin_key(frame, '\0', out);
  } else if (byte == '/' && can_close(frame)) {
    add(out, {.expected = "function>\n</tool_call>"});
  }
}

void Reader::begin_argument(const Frame& arguments, Readings& out) {
  const std::shared_ptr<const Frame> parent = beneath(moved_to(arguments, Place::AfterValue));
  const auto raw_string = [&](const TextRule& rule, std::string_view expected) {
    return Frame{
        .rule = &rule, .parent = parent, .kind = Kind::RawString, .expected = expected, .cursor = start_of(rule)};
  };
  bool may_be_json = false;
  for (const Shape& shape : grammar_.nodes[arguments.child].shapes) {
    if (shape.depth > arguments.levels) continue;
    may_be_json = may_be_json || shape.kind != Shape::Kind::String;
    if (shape.kind == Shape::Kind::String) add(out, raw_string(shape.text, "\n"));
  }
  if (!may_be_json) return;
  add(out, {.parent = beneath(raw_string(no_text(), "")),
            .kind = Kind::Value,
            .expected = "\n",
            .child = arguments.child,
            .levels = arguments.levels});
}

void Reader::end_tool_name(const Frame& name, Readings& out) const {
  const ToolRule& tool = grammar_.tools[name.cursor.state];
  if (grammar_.json_calls) {
    return add(out, {.parent = beneath({.expected = kJsonCallClosing}),
                     .kind = Kind::Value,
                     .expected = kJsonCallMiddle.substr(1),
                     .child = tool.arguments});
  }
  for (const Shape& shape : grammar_.nodes[tool.arguments].shapes) {
    if (shape.kind != Shape::Kind::Object || shape.depth > kMaxValueDepth) continue;
    add(out, {.shape = &shape,
              .parent = name.parent,
              .kind = Kind::Arguments,
              .expected = "\n",
              .tool = &tool,
              .levels = kMaxValueDepth - 1});
  }
}

void Reader::step_number(const Frame& frame, char byte, Readings& out) {
  const NumberRule& rule = frame.shape->number;
  if (std::string_view("0123456789-+.eE").find(byte) != std::string_view::npos) {
    if (out.size() < kMaxReadings && can_be_new_number(rule, frame.digits + byte, *frame.parent)) {
      out.emplace_back(frame).digits += byte;
    }
  } else if (std::string_view(",]} \t\r\n<").find(byte) != std::string_view::npos &&
             is_new_number(rule, frame.digits, *frame.parent)) {
    const bool remembered = wants_unique(*frame.parent);
    end_value(frame, remembered ? to_characters(Decimal(frame.digits).canonical()) : U"", {&byte, 1}, out);
  }
}

void Reader::step_text(const Frame& frame, char byte, Readings& out) {
  const TextScope scope = scope_of(frame);
  const bool in_tag = frame.kind == Kind::TagKey || frame.kind == Kind::ToolName;
  const char tag_end = grammar_.json_calls ? '"' : '>';
  if (frame.kind == Kind::Word) {
    if (scope.may_end(frame.cursor)) end_value(frame, scope.text_of(frame.cursor), {&byte, 1}, out);
  } else if (byte == (in_tag ? tag_end : frame.quote) && frame.spelling.between_characters()) {
    if (!scope.may_end(frame.cursor)) return;
    if (frame.kind == Kind::ToolName) return end_tool_name(frame, out);
    return is_key(frame) ? end_key(frame, out) : end_value(frame, scope.text_of(frame.cursor), {}, out);
  } else if (in_tag && (byte == '\n' || byte == '<')) {
    return;
  }
  TextCursor cursor = frame.cursor;
  Spelling spelling = frame.spelling;
  if (!spelling.feed(byte, frame.quote, scope, cursor) || out.size() >= kMaxReadings) return;
  work_.add(kWorkPerStep);
  out.emplace_back(frame).cursor = std::move(cursor);
  out.back().spelling = spelling;
}

bool Reader::read_held_as_text(const Frame& frame, TextCursor& cursor) {
  cursor = frame.cursor;
  const TextScope scope = scope_of(frame);
  return std::ranges::all_of(frame.end.held(),
                             [&](char c) { return frame.spelling.between_characters() && scope.push(cursor, c); });
}

void Reader::step_raw_string(const Frame& frame, char byte, Readings& out) {
  work_.add(2 * kWorkPerStep);
  const TextScope scope = scope_of(frame);
  const ValueEndings& endings = frame.parent->tool->endings;
  Frame next = frame;
  const ValueEnd::Step taken = next.end.feed(byte, endings);
  for (const char c : taken.text) {
    if (!next.spelling.feed(c, '\0', scope, next.cursor)) return;
  }
  const auto may_end_here = [&] { return next.spelling.between_characters() && scope.may_end(next.cursor); };
  if (!taken.next_tag.empty()) {
    if (may_end_here()) end_value(next, {}, taken.next_tag, out);
    return;
  }
  const auto leads_on = [&](const ValueEndings::Ending& ending) {
    return !read(*frame.parent, std::string_view(ending.text).substr(ending.next_tag)).empty();
  };
  if (TextCursor cursor; read_held_as_text(next, cursor) ||
                         (may_end_here() && std::ranges::any_of(endings.beginning_with(next.end.held()), leads_on))) {
    add(out, std::move(next));
  }
}

const ToolRule* find_tool(const Grammar& grammar, std::string_view name) {
  const auto found = std::ranges::find(grammar.tool_names.words, to_characters(name));
  return found == grammar.tool_names.words.end() ? nullptr : &grammar.tools[found - grammar.tool_names.words.begin()];
}

JsonTypes argument_types(const Grammar& grammar, std::string_view tool, std::string_view key) {
  constexpr std::array<JsonTypes, 5> kTypes{kJsonNull | kJsonBoolean | kJsonNumber, kJsonNumber, kJsonString,
                                            kJsonArray, kJsonObject};
  JsonTypes types = kJsonString;
  for (const Frame& value : json_readings(grammar, tool, key)) {
    for (const Shape& shape : grammar.nodes[value.child].shapes) types |= kTypes[static_cast<std::size_t>(shape.kind)];
  }
  return types;
}

bool allows_as_json(const Grammar& grammar, std::string_view tool, std::string_view key, std::string_view text) {
  Reader reader(grammar);
  const std::string closed = fmt::format("{}\n</parameter>\n<", text);
  return std::ranges::any_of(json_readings(grammar, tool, key),
                             [&](const Frame& value) { return !reader.read(value, closed).empty(); });
}

bool allows_arguments(const Grammar& grammar, const ToolRule& tool, std::string_view json) {
  Reader reader(grammar);
  const Frame start{.parent = beneath({}), .kind = Kind::Value, .child = tool.arguments};
  return std::ranges::any_of(reader.read(start, json), [&](const Frame& frame) { return reader.may_end(frame); });
}

}  // namespace outrider::grammar
