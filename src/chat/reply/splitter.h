#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply/call_reader.h"
#include "chat/reply/stop_matcher.h"
#include "chat/reply_parser.h"

namespace outrider {

// Divides a reply's text into reasoning, content and calls. It reads on only as far as more text could change nothing,
// so how the text arrives cannot matter. Positions count the bytes of all text and tags so far.
class ReplySplitter {
 public:
  enum class Tag : std::uint8_t { ThinkOpen, ThinkClose, CallOpen, CallClose };

  explicit ReplySplitter(const ReplyParser::Options& options);
  ReplySplitter(const ReplySplitter&) = delete;
  ReplySplitter& operator=(const ReplySplitter&) = delete;
  ~ReplySplitter() = default;

  void add_text(std::string_view text) { text_ += text; }  // whole characters
  void add_tag(Tag tag, std::string_view spelling);
  // `turn_ended` is false if the reply was cut off.
  ReplyEnd finish(bool turn_ended);
  // Everything that is decided and has not been taken yet.
  std::vector<ReplyPiece> take();

  [[nodiscard]] std::size_t position() const { return text_.size(); }
  [[nodiscard]] bool in_reasoning() const { return state_ == State::Reasoning && !think_closed_; }
  [[nodiscard]] bool stopped() const { return state_ == State::Stopped; }
  [[nodiscard]] const std::string& stop_string() const { return stop_string_; }

 private:
  enum class State : std::uint8_t { Reasoning, AfterReasoning, Content, AfterCall, Stopped };
  enum class Verdict : std::uint8_t { Wait, Text, Taken };
  struct Mark {
    Tag tag = Tag::ThinkOpen;
    std::size_t end = 0;
  };

  [[nodiscard]] ReplyText reply() const { return {.text = text_, .is_whole = is_whole_, .turn_ended = turn_ended_}; }
  void read_on();
  void add_prose(std::size_t end);
  Verdict take_tag(const Mark& mark);
  Verdict take_call(const Mark& mark);
  Verdict take_bare_call();
  Verdict take_calls_in_reasoning();
  [[nodiscard]] bool may_be_bare_call() const;
  std::optional<std::size_t> read_doubtful_call(const ReplyText& reply, std::size_t at,
                                                std::vector<ReplyPiece>& pieces);
  void add_call_pieces(std::vector<ReplyPiece> pieces);
  void end_calls_at(std::size_t end);
  void release(std::size_t end);

  jinja::Variables schemas_;
  std::shared_ptr<const grammar::Grammar> grammar_;
  bool parallel_calls_;
  bool exact_answer_;
  StopMatcher stops_;
  State state_;

  std::string text_;
  std::map<std::size_t, Mark> marks_;  // the tags that came as tokens, by where they begin
  bool think_closed_ = false;
  bool is_whole_ = false;
  bool turn_ended_ = false;
  std::size_t cursor_ = 0;         // text before this is decided; it stays before a call until that ends
  std::size_t released_ = 0;       // text before this has been given out or dropped
  std::size_t solid_end_ = 0;      // only whitespace follows, which is dropped if a tag comes next
  std::size_t section_begin_ = 0;  // of the prose since the reasoning or the last call
  std::unique_ptr<CallReader> call_;
  int calls_ = 0;
  int unclosed_thinks_ = 0;  // <think> tags that the answer has quoted
  std::string stop_string_;
  std::vector<ReplyPiece> pieces_;
};

}  // namespace outrider
