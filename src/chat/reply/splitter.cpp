#include "chat/reply/splitter.h"

#include <algorithm>
#include <utility>

#include "chat/grammar/reader.h"
#include "chat/jinja/parse_json.h"
#include "chat/jinja/strings.h"
#include "chat/reply/call_tags.h"

namespace outrider {
namespace {

using Kind = ReplyEvent::Kind;
using Status = CallReader::Status;

constexpr std::string_view kBareOpening = "<function=";

bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

// A call that no mask has held must still keep to the tool's strict schema.
bool keeps_to(const grammar::Grammar& grammar, const std::vector<ReplyPiece>& pieces) {
  const grammar::ToolRule* tool = nullptr;
  return std::ranges::all_of(pieces, [&](const ReplyPiece& piece) {
    if (piece.kind == Kind::CallStart) tool = grammar::find_tool(grammar, piece.text);
    return tool != nullptr && (piece.kind != Kind::CallArguments || !tool->strict ||
                               grammar::allows_arguments(grammar, *tool, piece.text));
  });
}

}  // namespace

ReplySplitter::ReplySplitter(const ReplyParser::Options& options)
    : grammar_(options.grammar),
      parallel_calls_(options.parallel_calls),
      exact_answer_(options.exact_answer),
      stops_(options.stop),
      state_(options.starts_in_reasoning ? State::Reasoning : State::Content) {
  for (const Tool& tool : options.tools) schemas_.emplace(tool.name, jinja::try_parse_json(tool.parameters));
}

void ReplySplitter::add_tag(Tag tag, std::string_view spelling) {
  marks_[text_.size()] = {.tag = tag, .end = text_.size() + spelling.size()};
  text_ += spelling;
  think_closed_ = think_closed_ || tag == Tag::ThinkClose;
}

void ReplySplitter::read_on() {
  while (cursor_ < text_.size() && !stopped()) {
    const auto mark = marks_.find(cursor_);
    const Verdict verdict = mark != marks_.end() ? take_tag(mark->second)
                            : may_be_bare_call() ? take_bare_call()
                                                 : Verdict::Text;
    if (verdict == Verdict::Wait) return;
    if (verdict == Verdict::Text) add_prose(mark != marks_.end() ? mark->second.end : cursor_ + 1);
  }
}

void ReplySplitter::add_prose(std::size_t end) {
  while (cursor_ < end && !stopped()) {
    const char byte = text_[cursor_++];
    if (!is_space(byte)) solid_end_ = cursor_;
    const bool in_gap = byte == '\n' && (!exact_answer_ || cursor_ <= section_begin_ + 2);
    if ((state_ == State::Reasoning && solid_end_ == 0) || (state_ == State::AfterReasoning && in_gap) ||
        (state_ == State::AfterCall && is_space(byte))) {
      released_ = cursor_;
    } else if (state_ != State::Reasoning) {
      state_ = State::Content;
      if (const std::string* stop = stops_.feed(byte)) {
        release(cursor_ - stop->size());
        stop_string_ = *stop;
        state_ = State::Stopped;
      }
    }
  }
}

ReplySplitter::Verdict ReplySplitter::take_tag(const Mark& mark) {
  const bool reasoning = state_ == State::Reasoning;
  if (mark.tag == Tag::CallOpen) {
    if (schemas_.empty()) return Verdict::Text;
    return reasoning ? take_calls_in_reasoning() : take_call(mark);
  }
  if (mark.tag == Tag::CallClose) return Verdict::Text;
  if (mark.tag == Tag::ThinkOpen) {
    if (cursor_ > 0) {
      unclosed_thinks_ += reasoning ? 0 : 1;
      return Verdict::Text;
    }
    state_ = State::Reasoning;
  } else if (reasoning) {
    release(solid_end_);
    state_ = State::AfterReasoning;
    section_begin_ = mark.end;
  } else if (unclosed_thinks_ > 0) {
    --unclosed_thinks_;
    return Verdict::Text;
  } else {
    release(cursor_);
    stops_.reset();
  }
  cursor_ = released_ = mark.end;
  return Verdict::Taken;
}

ReplySplitter::Verdict ReplySplitter::take_call(const Mark& mark) {
  if (!call_ && calls_ > 0 && !parallel_calls_) {
    release(solid_end_);
    state_ = State::Stopped;
    return Verdict::Taken;
  }
  if (!call_)
    call_ = grammar_ ? read_constrained_call(schemas_, *grammar_, mark.end) : read_free_call(schemas_, mark.end);
  const Status status = call_->read(reply());
  add_call_pieces(call_->writer().take());
  if (status == Status::Open) return Verdict::Wait;
  if (status == Status::Closed) end_calls_at(call_->position());
  call_.reset();
  return status == Status::Closed ? Verdict::Taken : Verdict::Text;
}

// Models sometimes leave <tool_call> out. A call that is only shown has the tag spelled out before it, or stands within
// a line or a code fence.
bool ReplySplitter::may_be_bare_call() const {
  const std::string_view next = std::string_view(text_).substr(cursor_, kBareOpening.size());
  if (schemas_.empty() || !kBareOpening.starts_with(next)) return false;
  const std::string_view before = std::string_view(text_).substr(section_begin_, cursor_ - section_begin_);
  if (!before.empty() && !before.ends_with('\n') && state_ != State::AfterCall) return false;
  return next != kBareOpening ||
         (!jinja::strip_right(before).ends_with("<tool_call>") && jinja::split(before, "```").size() % 2 == 1);
}

// It counts if it calls a tool that is on offer, and is closed by the token or followed by no prose.
ReplySplitter::Verdict ReplySplitter::take_bare_call() {
  const CallTag tag = read_tag(reply(), cursor_);
  if (tag.kind == CallTag::Kind::Unfinished) return Verdict::Wait;
  if (!tag.names(CallTag::Element::Function) || !schemas_.contains(tag.name)) return Verdict::Text;
  if (state_ == State::Reasoning) return take_calls_in_reasoning();
  if (!is_whole_) return Verdict::Wait;
  std::vector<ReplyPiece> pieces;
  const std::optional<std::size_t> end = read_doubtful_call(reply(), cursor_, pieces);
  if (!end) return Verdict::Text;
  const CallTag next = read_tag(reply(), skip_spaces(text_, *end));
  const bool has_token = std::any_of(marks_.lower_bound(cursor_), marks_.lower_bound(*end),
                                     [](const auto& mark) { return mark.second.tag == Tag::CallClose; });
  if (!has_token && next.begin < text_.size() && !next.opens(CallTag::Element::Call) &&
      !next.names(CallTag::Element::Function)) {
    return Verdict::Text;
  }
  add_call_pieces(std::move(pieces));
  end_calls_at(*end);
  return Verdict::Taken;
}

// Calls in the reasoning count only if the turn ends with them, or with them and an empty answer.
ReplySplitter::Verdict ReplySplitter::take_calls_in_reasoning() {
  const auto is_followed_by_prose = [&](const Mark& mark, std::string_view markup) {
    const std::size_t next = skip_spaces(text_, mark.end);
    return next < text_.size() && markup.find(text_[next]) == std::string_view::npos;
  };
  std::size_t end = text_.size();
  for (auto mark = marks_.lower_bound(cursor_); mark != marks_.end() && mark->first < end; ++mark) {
    const Tag tag = mark->second.tag;
    if (tag == Tag::ThinkClose) end = mark->first;
    if ((mark->first == cursor_ && is_followed_by_prose(mark->second, "<{")) ||
        (tag == Tag::CallClose && is_followed_by_prose(mark->second, "<")) ||
        (tag == Tag::ThinkClose && is_followed_by_prose(mark->second, ""))) {
      return Verdict::Text;
    }
  }
  if (!turn_ended_) return is_whole_ ? Verdict::Text : Verdict::Wait;
  const ReplyText thoughts{.text = std::string_view(text_).substr(0, end), .is_whole = true, .turn_ended = true};
  std::vector<ReplyPiece> pieces;
  for (std::size_t at = cursor_; at < end; at = skip_spaces(thoughts.text, at)) {
    const std::optional<std::size_t> call_end = read_doubtful_call(thoughts, at, pieces);
    if (!call_end) return Verdict::Text;
    at = *call_end;
  }
  add_call_pieces(std::move(pieces));
  end_calls_at(text_.size());
  return Verdict::Taken;
}

// Gives the end of the call at `at` in a whole reply, if there is one, and appends its pieces.
std::optional<std::size_t> ReplySplitter::read_doubtful_call(const ReplyText& reply, std::size_t at,
                                                             std::vector<ReplyPiece>& pieces) {
  const auto mark = marks_.find(at);
  const bool has_tag = mark != marks_.end() && mark->second.tag == Tag::CallOpen;
  if (!has_tag && !reply.text.substr(at).starts_with(kBareOpening)) return std::nullopt;
  const std::unique_ptr<CallReader> call = read_free_call(schemas_, has_tag ? mark->second.end : at);
  if (call->read(reply) != Status::Closed) return std::nullopt;
  std::vector<ReplyPiece> own = call->writer().take();
  if (grammar_ && !keeps_to(*grammar_, own)) return std::nullopt;
  std::ranges::move(own, std::back_inserter(pieces));
  return call->position();
}

void ReplySplitter::add_call_pieces(std::vector<ReplyPiece> pieces) {
  if (!pieces.empty()) release(solid_end_);
  for (ReplyPiece& piece : pieces) {
    if (calls_ > 0 && !parallel_calls_) return;
    calls_ += piece.kind == Kind::CallEnd ? 1 : 0;
    pieces_.push_back(std::move(piece));
  }
}

void ReplySplitter::end_calls_at(std::size_t end) {
  cursor_ = released_ = section_begin_ = end;
  state_ = State::AfterCall;
  stops_.reset();
}

void ReplySplitter::release(std::size_t end) {
  if (end <= released_) return;
  pieces_.push_back({.kind = state_ == State::Reasoning ? Kind::Reasoning : Kind::Content,
                     .text = text_.substr(released_, end - released_),
                     .begin = released_,
                     .end = end});
  released_ = end;
}

std::vector<ReplyPiece> ReplySplitter::take() {
  read_on();
  if (state_ == State::Reasoning) {
    release(solid_end_);
  } else if (!stopped()) {
    release(std::min(schemas_.empty() ? cursor_ : solid_end_, cursor_ - stops_.undecided()));
  }
  return std::exchange(pieces_, {});
}

ReplyEnd ReplySplitter::finish(bool turn_ended) {
  is_whole_ = true;
  turn_ended_ = turn_ended;
  read_on();
  if (!stopped() && !call_) release(state_ == State::Reasoning ? solid_end_ : text_.size());
  const bool cut_off = call_ || (!turn_ended && !stopped());
  state_ = State::Stopped;
  if (!stop_string_.empty()) return ReplyEnd::StopString;
  if (cut_off) return ReplyEnd::Length;
  return calls_ > 0 ? ReplyEnd::ToolCalls : ReplyEnd::Stop;
}

}  // namespace outrider
