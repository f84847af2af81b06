// Reads a text against a grammar, byte by byte. Where the options of a union begin alike, the text has several
// readings. A reading is a stack of frames, and one that is returned can always be brought to an end.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/grammar/spelling.h"
#include "chat/schema.h"

namespace outrider::grammar {

// What stands around the name and the arguments of a call in JSON.
inline constexpr std::string_view kJsonCallOpening = "\n{\"name\": \"";
inline constexpr std::string_view kJsonCallMiddle = R"(", "arguments": )";
inline constexpr std::string_view kJsonCallClosing = "}\n</tool_call>";

// The top of a stack. Frames beneath it are shared, and already stand where they will when the value above them ends.
struct Frame {
  enum class Kind : std::uint8_t {
    End,
    Value,  // of the node `child`, not yet begun
    Array,
    Object,
    Arguments,  // an object whose members stand between tags
    Number,
    Word,
    String,
    Key,
    TagKey,
    ToolName,
    RawString,  // an argument, as it is
  };
  enum class Place : std::uint8_t { First, AfterComma, AfterKey, AfterColon, AfterValue, InTag };

  const Shape* shape = nullptr;
  const TextRule* rule = nullptr;
  std::shared_ptr<const Frame> parent;
  Kind kind = Kind::End;
  Place place = Place::First;
  char quote = 0;
  std::uint8_t spaces = 0;
  std::string_view expected;  // bytes that must come before anything else
  const ToolRule* tool = nullptr;
  NodeId child = kNothing;
  int levels = kMaxValueDepth;  // that the values within may still open

  int count = 0;  // of items or members
  int required_seen = 0;
  int unlisted = 0;
  std::shared_ptr<const std::vector<bool>> seen;  // of each listed key
  std::shared_ptr<const Written> written;

  TextCursor cursor;
  Spelling spelling;
  ValueEnd end;
  std::string digits;

  bool operator==(const Frame&) const = default;
};

using Readings = std::vector<Frame>;

class Reader {
 public:
  static constexpr int kMaxSpaces = 48;  // in a row, or a model could indent for ever

  static constexpr int kMaxEarlyUnlistedKeys = 2;  // within a call, while a required key is still to come

  explicit Reader(const Grammar& grammar) : grammar_(grammar) {}

  [[nodiscard]] Frame start() const;
  // Appends the readings that follow, up to kMaxReadings in all.
  void step(const Frame& frame, char byte, Readings& out);
  Readings read(const Frame& frame, std::string_view bytes);
  bool may_end(const Frame& frame);

  // For the frames that have a rule.
  TextScope scope_of(const Frame& frame) { return scope_in(frame, *frame.parent); }
  // The cursor of a RawString if the bytes that it holds turn out to be text. Returns false if they cannot.
  bool read_held_as_text(const Frame& frame, TextCursor& cursor);

  Work& work() { return work_; }

 private:
  TextScope scope_in(const Frame& frame, const Frame& owner);
  [[nodiscard]] bool fits(NodeId node, const Frame& owner) const;
  [[nodiscard]] bool is_quote(char byte) const;
  bool is_alive(const Frame& scalar, const Frame& owner);
  bool is_new_number(const NumberRule& rule, const std::string& digits, const Frame& owner);
  bool can_be_new_number(const NumberRule& rule, const std::string& digits, const Frame& owner);

  void begin_value(NodeId node, const Frame& owner, char byte, Readings& out);
  void end_value(const Frame& frame, const std::u32string& text, std::string_view next, Readings& out);
  bool step_space(const Frame& frame, char byte, Readings& out);

  bool can_add_item(const Frame& array);
  void step_array(const Frame& frame, char byte, Readings& out);

  Readings keys_of(const Frame& object);
  void begin_key(const Frame& object, char quote, Readings& out);
  void end_key(const Frame& key, Readings& out);
  void step_object(const Frame& frame, char byte, Readings& out);
  void step_arguments(const Frame& frame, char byte, Readings& out);
  void begin_argument(const Frame& arguments, Readings& out);
  void end_tool_name(const Frame& name, Readings& out) const;

  void step_number(const Frame& frame, char byte, Readings& out);
  void step_text(const Frame& frame, char byte, Readings& out);
  void step_raw_string(const Frame& frame, char byte, Readings& out);

  const Grammar& grammar_;
  Work work_;
};

// Null if the grammar has no such tool.
const ToolRule* find_tool(const Grammar& grammar, std::string_view name);
JsonTypes argument_types(const Grammar& grammar, std::string_view tool, std::string_view key);
// Whether an argument's text is allowed as a value other than a string.
bool allows_as_json(const Grammar& grammar, std::string_view tool, std::string_view key, std::string_view text);
bool allows_arguments(const Grammar& grammar, const ToolRule& tool, std::string_view json);

}  // namespace outrider::grammar
