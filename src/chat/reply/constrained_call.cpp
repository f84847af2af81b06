#include <optional>
#include <utility>

#include "chat/grammar/reader.h"
#include "chat/reply/call_reader.h"

namespace outrider {
namespace {

class ConstrainedCall : public CallReader {
 public:
  ConstrainedCall(const jinja::Variables& schemas, const grammar::Grammar& grammar, std::size_t begin)
      : CallReader(schemas, begin), grammar_(grammar) {}

  Status read(const ReplyText& reply) override {
    if (tool_ == nullptr) {
      const std::optional<std::string_view> name = take_between(reply.text, "\n<function=", ">\n");
      if (!name) return reply.is_whole ? Status::NoCall : Status::Open;
      name_ = *name;
      tool_ = grammar::find_tool(grammar_, name_);
      if (tool_ == nullptr) return Status::NoCall;
      writer_.announce(name_, position_ - name_.size() - 2, position_ - 2);
    }
    while (!value_ || read_value(reply.text)) {
      if (take_between(reply.text, "</function>", "</tool_call>")) {
        writer_.close(position_);
        return Status::Closed;
      }
      const std::optional<std::string_view> key = take_between(reply.text, "<parameter=", ">\n");
      if (!key) break;
      begin_argument(std::string(*key));
    }
    return Status::Open;
  }

 private:
  std::optional<std::string_view> take_between(std::string_view text, std::string_view before, std::string_view after) {
    if (!text.substr(position_).starts_with(before)) return std::nullopt;
    const std::size_t begin = position_ + before.size();
    const std::size_t end = text.find(after, begin);
    if (end == std::string_view::npos) return std::nullopt;
    position_ = end + after.size();
    return text.substr(begin, end - begin);
  }

  // Under a strict schema, "5" is a number only if the number would be valid.
  void begin_argument(const std::string& key) {
    value_.emplace();
    if (!tool_->strict)
      return writer_.begin_argument(key, ArgumentWriter(property_types(schemas_.at(name_), key)), position_);
    const auto judge = [this, key](std::string_view text) {
      return grammar::allows_as_json(grammar_, name_, key, text);
    };
    writer_.begin_argument(key, ArgumentWriter(grammar::argument_types(grammar_, name_, key), judge), position_);
  }

  // Returns whether it has ended.
  bool read_value(std::string_view text) {
    std::string taken;
    std::string_view next_tag;
    while (next_tag.empty() && position_ < text.size()) {
      const ValueEnd::Step step = value_->feed(text[position_++], tool_->endings);
      taken += step.text;
      next_tag = step.next_tag;
    }
    writer_.add_text(taken, position_ - value_->held().size());
    position_ -= next_tag.size();
    if (!next_tag.empty()) value_.reset();
    return !value_;
  }

  const grammar::Grammar& grammar_;
  std::string name_;
  const grammar::ToolRule* tool_ = nullptr;
  std::optional<ValueEnd> value_;
};

// {"name": NAME, "arguments": OBJECT}. The grammar has made the object valid, so it is passed on as it comes.
class ConstrainedJsonCall : public CallReader {
 public:
  ConstrainedJsonCall(const jinja::Variables& schemas, std::size_t begin) : CallReader(schemas, begin) {}

  Status read(const ReplyText& reply) override {
    const std::string_view text = reply.text;
    if (!writer_.announced()) {
      const std::size_t begin = position_ + grammar::kJsonCallOpening.size();
      const std::size_t end = text.find(grammar::kJsonCallMiddle, begin);
      if (end == std::string_view::npos) return reply.is_whole ? Status::NoCall : Status::Open;
      writer_.announce(std::string(text.substr(begin, end - begin)), begin, end);
      position_ = end + grammar::kJsonCallMiddle.size();
    }
    const std::size_t begin = position_;
    while (!has_ended_ && position_ < text.size()) follow(text[position_++]);
    writer_.add_json(std::string(text.substr(begin, position_ - begin)), position_);
    if (!has_ended_ || !text.substr(position_).starts_with(grammar::kJsonCallClosing)) return Status::Open;
    position_ += grammar::kJsonCallClosing.size();
    writer_.close_with("", position_);
    return Status::Closed;
  }

 private:
  void follow(char byte) {
    if (std::exchange(is_escaped_, false)) return;
    is_escaped_ = byte == '\\';
    if (byte == '"') in_string_ = !in_string_;
    if (in_string_) return;
    if (byte == '{') ++depth_;
    if (byte == '}') has_ended_ = --depth_ == 0;
  }

  int depth_ = 0;
  bool in_string_ = false;
  bool is_escaped_ = false;
  bool has_ended_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_constrained_call(const jinja::Variables& schemas, const grammar::Grammar& grammar,
                                                  std::size_t begin) {
  if (grammar.json_calls) return std::make_unique<ConstrainedJsonCall>(schemas, begin);
  return std::make_unique<ConstrainedCall>(schemas, grammar, begin);
}

}  // namespace outrider
