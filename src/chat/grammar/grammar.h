// What a reply's answer or its calls may be, as plain data. schema_compiler.h makes it, and reader.h follows it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "chat/grammar/dfa.h"
#include "chat/grammar/number_rule.h"
#include "chat/grammar/regex.h"
#include "chat/reply/value_end.h"

namespace outrider::grammar {

inline constexpr int kMaxValueDepth = 64;         // of arrays and objects in each other
inline constexpr std::size_t kMaxReadings = 256;  // of one text, where the options of unions begin alike

// Every grammar begins with these nodes.
using NodeId = int;
inline constexpr NodeId kNothing = 0;
inline constexpr NodeId kAnything = 1;
inline constexpr NodeId kAnyObject = 2;

// A set of strings: either a list, or those that an automaton and limits of length allow, less a list.
struct TextRule {
  bool listed = false;
  std::vector<std::u32string> words;  // sorted; those that are left out, unless `listed`
  std::shared_ptr<const Dfa> dfa;     // null if any text will do; it keeps to `least` by itself
  int least = 0;
  int most = kUnlimited;
};

// One kind of value, with no choice left in it but those of its parts.
struct Shape {
  enum class Kind : std::uint8_t { Word, Number, String, Array, Object };  // a Word is a constant without quotes

  struct OtherKeys {
    TextRule keys;
    NodeId value = kNothing;
  };

  Kind kind = Kind::Word;
  TextRule text;  // of an object, its listed keys
  NumberRule number;
  int least = 0;  // items or properties
  int most = kUnlimited;
  std::vector<NodeId> children;  // the first items, or the value of each listed key
  NodeId rest = kNothing;        // the other items
  bool unique = false;
  std::vector<int> turns;  // of each listed key: how many required keys the schema puts before it, or -1 if optional
  int required = 0;
  std::vector<OtherKeys> others;
  int depth = 0;  // of its shallowest value; more than kMaxValueDepth if it has none
};

struct Node {
  std::vector<Shape> shapes;
  int depth = kMaxValueDepth + 1;
};

struct ToolRule {
  NodeId arguments = kAnyObject;
  bool strict = false;
  ValueEndings endings;
};

// With tools it is the inside of one call, from after <tool_call> to the end of </tool_call>, and otherwise an answer.
struct Grammar {
  std::vector<Node> nodes;
  NodeId answer = kAnything;
  std::optional<TextRule> bare_answer;  // if set, the answer is such a text, and not JSON
  TextRule tool_names;
  std::vector<ToolRule> tools;  // in the order of their names
  bool json_calls = false;      // a call is {"name": NAME, "arguments": OBJECT}, as in Qwen3-Next, and not tags
};

}  // namespace outrider::grammar
