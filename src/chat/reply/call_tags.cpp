#include "chat/reply/call_tags.h"

#include <algorithm>

#include "chat/jinja/strings.h"

namespace outrider {
namespace {

using Element = CallTag::Element;
using Kind = CallTag::Kind;

constexpr std::size_t kMaxTagBytes = 300;

Element element_of(std::string_view word) {
  if (word == "tool_call") return Element::Call;
  if (word == "function" || word == "invoke") return Element::Function;
  return word == "parameter" ? Element::Parameter : Element::Other;
}

bool is_in_word(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '-' || c == '.';
}

// `rest` is what follows the word.
void read_name(std::string_view rest, CallTag& tag) {
  rest = jinja::strip_left(rest, " ");
  tag.has_attribute = rest.starts_with("name=");
  if (tag.has_attribute) rest.remove_prefix(4);
  tag.is_named = rest.starts_with('=') || rest.starts_with(':');
  if (!tag.is_named) return;
  tag.name = jinja::strip(rest.substr(1), " \r");
  if (tag.name.starts_with('"') || tag.name.starts_with('\'')) {
    tag.name = tag.name.substr(1, tag.name.find(tag.name[0], 1) - 1);
  }
}

}  // namespace

std::size_t skip_spaces(std::string_view text, std::size_t at) {
  return std::min(text.find_first_not_of(" \t\r\n", at), text.size());
}

CallTag read_tag(const ReplyText& reply, std::size_t at) {
  const std::string_view text = reply.text.substr(at, kMaxTagBytes);
  const CallTag none{.begin = at, .end = at};
  const CallTag unfinished{.kind = Kind::Unfinished, .begin = at, .end = at};
  const CallTag& cut_short = reply.is_whole || text.size() == kMaxTagBytes ? none : unfinished;
  if (!text.starts_with('<')) return text.empty() ? cut_short : none;
  const bool closing = text.starts_with("</");
  const std::string_view inside = text.substr(closing ? 2 : 1);
  const std::string_view word(inside.begin(), std::ranges::find_if_not(inside, is_in_word));
  if (word.size() == inside.size()) return cut_short;
  CallTag tag{.kind = closing ? Kind::Closing : Kind::Opening, .element = element_of(word), .word = word, .begin = at};
  if (word.empty() || (tag.element == Element::Other && inside[word.size()] != '>')) return none;
  const std::size_t stop = inside.find_first_of("<>\n");
  if (stop == std::string_view::npos) return cut_short;
  if (!closing) read_name(inside.substr(word.size(), stop - word.size()), tag);
  // The closing bracket may be missing, where the tag is plain without it.
  const bool has_bracket = inside[stop] == '>';
  if (!has_bracket && !(closing ? stop == word.size() : tag.is_named)) return none;
  tag.end = at + (closing ? 2 : 1) + stop + (has_bracket ? 1 : 0);
  return tag;
}

bool TagRun::closes(Element element) const {
  return std::ranges::any_of(tags, [&](const CallTag& tag) { return tag.element == element; });
}

TagRun read_run(const ReplyText& reply, std::size_t at) {
  TagRun run{.end = at};
  while ((run.next = read_tag(reply, skip_spaces(reply.text, run.end))).kind == Kind::Closing) {
    run.tags.push_back(run.next);
    run.end = run.next.end;
  }
  return run;
}

}  // namespace outrider
