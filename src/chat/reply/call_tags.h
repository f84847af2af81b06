// The tags of a call, in the spellings that models really use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "chat/reply/call_reader.h"

namespace outrider {

struct CallTag {
  enum class Kind : std::uint8_t { None, Unfinished, Opening, Closing };
  enum class Element : std::uint8_t { Other, Call, Function, Parameter };

  Kind kind = Kind::None;
  Element element = Element::Other;
  std::string_view word;       // after the bracket
  bool is_named = false;       // as in <function=NAME> or <function name="NAME">, though the name may be empty
  bool has_attribute = false;  // the second of those, which files of XML have too
  std::string_view name;
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] bool opens(Element wanted) const { return kind == Kind::Opening && element == wanted; }
  [[nodiscard]] bool closes(Element wanted) const { return kind == Kind::Closing && element == wanted; }
  [[nodiscard]] bool names(Element wanted) const { return opens(wanted) && is_named; }
};

// At the end of a reply that is not whole, the tag is Unfinished.
CallTag read_tag(const ReplyText& reply, std::size_t at);

// Closing tags with only whitespace between them.
struct TagRun {
  std::vector<CallTag> tags;
  std::size_t end = 0;  // of the last
  CallTag next;         // after more whitespace; it begins at the text's size if nothing follows

  [[nodiscard]] bool closes(CallTag::Element element) const;
};

TagRun read_run(const ReplyText& reply, std::size_t at);
std::size_t skip_spaces(std::string_view text, std::size_t at);

}  // namespace outrider
