#include "chat/reply/value_bounds.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>
#include <vector>

namespace outrider {
namespace {

using Element = CallTag::Element;
using Kind = CallTag::Kind;

constexpr std::size_t kMaxStrayBytes = 80;  // between a value's closing tag and the next tag

CallTag next_tag(const ReplyText& reply, std::size_t from) {
  for (std::size_t at = from; (at = reply.text.find('<', at)) != std::string_view::npos; ++at) {
    if (const CallTag tag = read_tag(reply, at); tag.kind != Kind::None) return tag;
  }
  return {.begin = reply.text.size(), .end = reply.text.size()};
}

bool is_followed_by_prose(const ReplyText& reply, const TagRun& run) {
  return run.next.begin < reply.text.size() && !run.next.opens(Element::Call) && !run.next.names(Element::Function);
}

}  // namespace

// One pass over the rest of a whole reply.
class ValueBounds::Balance {
 public:
  Balance(const ValueBounds& value, const ReplyText& reply) : value_(value), reply_(reply) {}

  std::optional<Ending> find() {
    for (CallTag tag = next_tag(reply_, value_.scanned_); tag.kind != Kind::None; tag = next_tag(reply_, tag.end)) {
      if (tag.kind == Kind::Opening) {
        if (is_complete_ && tag.element == Element::Call && value_.begins_line(reply_.text, tag.begin)) break;
        open(tag);
      } else if (value_.may_close_value(tag)) {
        const bool quoted = close_quoted(tag);
        if (!quoted && tag.begin >= judged_end_ && try_ending(tag)) return ending_;
        if (tag.element != Element::Parameter) continue;
        last_close_ = tag;
        last_close_quoted_ = quoted;
      }
    }
    if (ending_ || (left_open_ && (!left_open_quoted_ || reply_.turn_ended))) return ending_ ? ending_ : left_open_;
    // The value has opened tags and never closed them, and they have taken the call's own for theirs.
    if (!last_close_ || !reply_.turn_ended) return std::nullopt;
    const TagRun run = read_run(reply_, last_close_->begin);
    return run.next.begin == reply_.text.size() ? value_.judge(reply_, run) : std::nullopt;
  }

 private:
  struct Quoted {
    Element element = Element::Other;
    bool stands_apart = false;  // on a line of its own, more or less
  };

  void open(const CallTag& tag) {
    if (tag.element == Element::Other) return;
    const bool ends_line = reply_.text.substr(tag.end).starts_with('\n') && read_run(reply_, tag.end).tags.empty();
    const bool stands_apart = ends_line || value_.begins_line(reply_.text, tag.begin);
    if (!left_open_ && !ending_ && tag.names(Element::Parameter)) {
      const auto is_call = [](const Quoted& open) { return open.stands_apart && open.element != Element::Parameter; };
      left_open_quoted_ = std::ranges::any_of(quoted_, is_call);
      const std::optional<std::size_t> close = closed_just_before(tag.begin);
      const bool is_awaited = stands_apart && value_.is_awaited_(tag.name);
      if (left_open_quoted_ ? close && is_awaited
                            : is_awaited || (close && !last_close_quoted_ && !tag.has_attribute)) {
        left_open_ = {.value_end = value_.before_framing(reply_.text, close.value_or(tag.begin)),
                      .markup_end = tag.begin};
      }
    }
    quoted_.push_back({.element = tag.element, .stands_apart = stands_apart});
  }

  // A tag at the start of a line does not close one that is merely mentioned within a line.
  bool close_quoted(const CallTag& tag) {
    const bool begins_line = value_.begins_line(reply_.text, tag.begin);
    const auto match = std::ranges::find_if(quoted_ | std::views::reverse, [&](const Quoted& open) {
      return open.element == tag.element && (open.stands_apart || !begins_line);
    });
    if (match == quoted_.rend()) return false;
    quoted_.erase(std::prev(match.base()), quoted_.end());
    if (left_open_quoted_ && tag.element != Element::Parameter &&
        read_run(reply_, tag.begin).next.begin < reply_.text.size()) {
      left_open_.reset();
    }
    return true;
  }

  // Where the last </parameter> begins, if only closing tags or a few stray words stand between it and `at`.
  [[nodiscard]] std::optional<std::size_t> closed_just_before(std::size_t at) const {
    if (!last_close_) return std::nullopt;
    const std::size_t next = read_run(reply_, last_close_->begin).next.begin;
    const bool may_stray = !last_close_quoted_ && value_.begins_line(reply_.text, last_close_->begin);
    return at <= next + (may_stray ? kMaxStrayBytes : 0) ? std::optional(last_close_->begin) : std::nullopt;
  }

  // Returns whether the ending is certain. One that prose follows may still turn out to be part of the value.
  bool try_ending(const CallTag& tag) {
    const TagRun run = read_run(reply_, tag.begin);
    std::optional<Ending> ending = value_.judge(reply_, run);
    if (!ending) return false;
    judged_end_ = run.end;
    const bool closes_value = run.closes(Element::Parameter);
    const bool is_complete =
        closes_value && (!ending->ends_call || run.closes(Element::Function) || run.closes(Element::Call));
    if (is_complete_ && !is_complete) return false;
    if (const std::optional<std::size_t> close = closed_just_before(tag.begin); close && !closes_value) {
      ending->value_end = value_.before_framing(reply_.text, *close);
    }
    is_complete_ = is_complete;
    ending_ = closes_value || !left_open_ ? ending : left_open_;
    return !ending->ends_call || !is_followed_by_prose(reply_, run);
  }

  const ValueBounds& value_;
  const ReplyText& reply_;
  std::vector<Quoted> quoted_;
  std::optional<CallTag> last_close_;
  bool last_close_quoted_ = false;
  std::optional<Ending> left_open_;  // at the first tag that is the next argument's if the value was never closed
  bool left_open_quoted_ = false;    // that tag is within a quoted call, and counts only if the quote never ends
  std::optional<Ending> ending_;
  bool is_complete_ = false;  // `ending_` has the closing tag of the value, and one of the call
  std::size_t judged_end_ = 0;
};

ValueBounds::ValueBounds(const ReplyText& reply, const CallTag& opening, std::string key,
                         std::function<bool(std::string_view)> is_awaited)
    : key_(std::move(key)),
      is_awaited_(std::move(is_awaited)),
      has_own_tags_(opening.element == Element::Other),
      framing_("\n"),
      begin_(opening.end),
      scanned_(opening.end) {
  const std::size_t line = reply.text.substr(0, opening.begin).find_last_not_of(" \t");
  if (line != std::string_view::npos && reply.text[line] == '\n')
    framing_ = reply.text.substr(line, opening.begin - line);
}

bool ValueBounds::begins_line(std::string_view text, std::size_t at) const { return before_framing(text, at) < at; }

std::size_t ValueBounds::before_framing(std::string_view text, std::size_t at) const {
  const std::string_view before = text.substr(begin_, at - begin_);
  return at - (before.ends_with(framing_) ? framing_.size() : before.ends_with('\n') ? 1 : 0);
}

bool ValueBounds::may_close_value(const CallTag& tag) const {
  constexpr std::array kInvented{"param", "function", "tool", "arg"};
  return tag.kind == Kind::Closing &&
         (tag.element != Element::Other || tag.word == key_ ||
          std::ranges::any_of(kInvented, [&](const char* start) { return tag.word.starts_with(start); }));
}

// Of the readings of a run, that wins in which the model made no slip.
std::size_t ValueBounds::first_markup(std::string_view text, const TagRun& run, bool ends_call) const {
  const auto first = [&](auto wanted) { return std::ranges::find_if(run.tags, wanted); };
  auto own =
      first([&](const CallTag& tag) { return tag.element == Element::Parameter && begins_line(text, tag.begin); });
  if (own == run.tags.end()) own = first([](const CallTag& tag) { return tag.element == Element::Parameter; });
  const auto is_function = [](const CallTag& tag) { return tag.element == Element::Function; };
  const bool swapped = ends_call && first(is_function) < own && std::none_of(own, run.tags.end(), is_function);
  if (own != run.tags.end() && !swapped && !(has_own_tags_ && run.tags[0].word == key_)) return own->begin;
  const std::string_view value = text.substr(begin_, run.tags[0].begin - begin_);
  const auto unopened = first([&](const CallTag& tag) {
    return tag.element != Element::Other ||
           (may_close_value(tag) && value.find("<" + std::string(tag.word)) == std::string_view::npos);
  });
  return (unopened == run.tags.end() ? run.tags.back() : *unopened).begin;
}

std::optional<ValueBounds::Ending> ValueBounds::judge(const ReplyText& reply, const TagRun& run) const {
  const bool closes_value = run.closes(Element::Parameter) || (has_own_tags_ && run.tags[0].word == key_);
  const bool closes_call = run.closes(Element::Call);
  const bool closes_function = run.closes(Element::Function);
  const bool goes_on = run.next.names(Element::Parameter)
                           ? (closes_value && !run.next.has_attribute) || is_awaited_(run.next.name)
                           : closes_value && run.next.opens(Element::Other) && is_awaited_(run.next.word);
  const bool is_cut_off = run.next.begin == reply.text.size() && !reply.turn_ended;
  if (!goes_on) {
    const bool ends = is_followed_by_prose(reply, run)
                          ? (closes_call && (reply.turn_ended || closes_value)) ||
                                (closes_value && closes_function && reply.turn_ended)
                          : closes_call || (!is_cut_off && (closes_value || closes_function));
    if (!ends) return std::nullopt;
  }
  return Ending{.value_end = before_framing(reply.text, first_markup(reply.text, run, !goes_on)),
                .markup_end = goes_on ? run.next.begin : run.end,
                .ends_call = !goes_on};
}

std::optional<ValueBounds::Ending> ValueBounds::find(const ReplyText& reply) {
  while (!needs_whole_) {
    const CallTag tag = next_tag(reply, scanned_);
    scanned_ = tag.begin;
    if (tag.kind == Kind::None || tag.kind == Kind::Unfinished) return std::nullopt;
    needs_whole_ = tag.element != Element::Other;
    if (may_close_value(tag)) {
      const TagRun run = read_run(reply, tag.begin);
      if (run.next.kind == Kind::Unfinished) {
        needs_whole_ = false;
        return std::nullopt;
      }
      const std::optional<Ending> ending = judge(reply, run);
      if (ending && !(ending->ends_call && is_followed_by_prose(reply, run))) return ending;
      needs_whole_ = std::ranges::any_of(run.tags, [](const CallTag& one) { return one.element != Element::Other; });
    }
    if (!needs_whole_) scanned_ = tag.end;
  }
  return reply.is_whole ? Balance(*this, reply).find() : std::nullopt;
}

// Of a reply that is cut off, all is given but what may be the start of the ending.
std::size_t ValueBounds::sure_end(const ReplyText& reply) const {
  std::size_t end = scanned_;
  if (reply.is_whole) {
    const ReplyText open{.text = reply.text};
    CallTag tag = next_tag(open, begin_);
    while (tag.kind == Kind::Opening ||
           (tag.kind == Kind::Closing &&
            (!may_close_value(tag) || read_run(open, tag.begin).next.kind != Kind::Unfinished))) {
      tag = next_tag(open, tag.end);
    }
    end = tag.begin;
  }
  const std::size_t line = reply.text.substr(0, end).find_last_not_of(" \t");
  return line >= begin_ && line < end && reply.text[line] == '\n' && end - line <= framing_.size() ? line : end;
}

}  // namespace outrider
