// A call that the model wrote freely. One in the right form is streamed. One that does not begin in it waits for the
// whole reply, and is then read as what it can only have meant, or else is left as text.
#include <algorithm>
#include <optional>
#include <utility>

#include "chat/jinja/parse_json.h"
#include "chat/jinja/print.h"
#include "chat/jinja/strings.h"
#include "chat/reply/call_reader.h"
#include "chat/reply/literal.h"
#include "chat/reply/value_bounds.h"

namespace outrider {
namespace {

using jinja::Value;
using Element = CallTag::Element;
using Kind = CallTag::Kind;

constexpr std::size_t kMaxHeaderBytes = 300;
constexpr std::string_view kNameCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";

bool is_wrapper(std::string_view key) {
  return key == "arguments" || key == "parameters" || key == "args" || key == "input";
}

// An object, which may have been written into a string; undefined for anything else.
Value as_arguments(const Value& value) {
  if (!value.is(Value::Type::String)) return value.is(Value::Type::Dict) ? value : Value();
  const std::optional<Literal> literal = read_literal(value.as_string(), true);
  return literal && literal->json.starts_with('{') ? jinja::try_parse_json(literal->json) : Value();
}

class FreeCall : public CallReader {
 public:
  FreeCall(const jinja::Variables& schemas, std::size_t begin) : CallReader(schemas, begin), begin_(begin) {}

  Status read(const ReplyText& reply) override {
    if (!value_) {
      if (needs_whole_ && !reply.is_whole) return Status::Open;
      const std::optional<Status> status = read_header(reply);
      if (status) return *status == Status::Open && reply.is_whole ? Status::NoCall : *status;
    }
    while (const std::optional<ValueBounds::Ending> ending = value_->find(reply)) {
      add_text(reply, ending->value_end);
      position_ = ending->markup_end;
      if (ending->ends_call) {
        writer_.close(position_);
        return Status::Closed;
      }
      begin_argument(reply, read_tag(reply, position_));
    }
    add_text(reply, value_->sure_end(reply));
    return Status::Open;
  }

 private:
  // Models also change a name's case, and put "functions." before it.
  void set_tool(std::string_view written, std::size_t begin, std::size_t end) {
    name_ = written;
    name_begin_ = begin;
    name_end_ = end;
    if (!schemas_.contains(written)) {
      const std::string plain =
          jinja::to_lower(jinja::strip(written.substr(written.starts_with("functions.") ? 10 : 0), "\"' "));
      const auto same = [&](const auto& tool) { return jinja::to_lower(tool.first) == plain; };
      if (std::ranges::count_if(schemas_, same) == 1) name_ = std::ranges::find_if(schemas_, same)->first;
    }
    const auto found = schemas_.find(name_);
    schema_ = found == schemas_.end() ? Value() : found->second;
    keys_ = property_names(schema_);
  }

  [[nodiscard]] bool is_declared(std::string_view key) const { return std::ranges::count(keys_, key) > 0; }
  void announce() { writer_.announce(name_, name_begin_, name_end_); }

  // These give no status where the first value has begun.
  std::optional<Status> read_header(const ReplyText& reply) {
    CallTag tag = read_tag(reply, skip_spaces(reply.text, begin_));
    while (tag.opens(Element::Call)) tag = read_tag(reply, skip_spaces(reply.text, tag.end));
    if (tag.kind == Kind::Unfinished || tag.begin == reply.text.size()) return Status::Open;
    if (tag.names(Element::Function) && !tag.name.empty()) {
      const auto name_begin = static_cast<std::size_t>(tag.name.data() - reply.text.data());
      set_tool(tag.name, name_begin, name_begin + tag.name.size());
      return read_body(reply, tag.end);
    }
    // Prose that mentions the tag goes on in the same line.
    const char first = reply.text[tag.begin];
    const bool in_line = reply.text.substr(begin_, tag.begin - begin_).find('\n') == std::string_view::npos;
    const bool is_word = tag.begin == begin_ && kNameCharacters.find(first) != std::string_view::npos;
    if (in_line && !is_word && first != '<' && first != '{' && first != '[') return Status::NoCall;
    needs_whole_ = true;
    if (!reply.is_whole) return Status::Open;
    if (read_json_calls(reply, tag.begin)) return Status::Closed;
    return read_misspelled_header(reply, tag.begin);
  }

  // Such as `function=NAME>`, `<NAME>` or `{"name": "NAME">`: a few words, of which just one names a tool.
  std::optional<Status> read_misspelled_header(const ReplyText& reply, std::size_t from) {
    const std::string_view text = reply.text.substr(0, from + kMaxHeaderBytes);
    const std::size_t line_end =
        std::min({text.find('\n', from), text.find("<parameter", from), text.find("</", from), text.size()});
    int found = 0;
    for (std::size_t at = from; (at = text.find_first_of(kNameCharacters, at)) < line_end;) {
      const std::size_t end = std::min(text.find_first_not_of(kNameCharacters, at), text.size());
      if (schemas_.contains(text.substr(at, end - at)) && ++found == 1) set_tool(text.substr(at, end - at), at, end);
      at = end;
    }
    if (found != 1) return Status::NoCall;
    const std::size_t after = std::min(text.find_first_not_of("\"'>}), \r", name_end_), line_end);
    const std::size_t body = text.substr(after).starts_with('(') ? after + 1 : after;
    const TagRun run = read_run(reply, body);
    return read_body(reply, run.next.names(Element::Parameter) ? run.end : body, true);
  }

  std::optional<Status> read_body(const ReplyText& reply, std::size_t at, bool is_guessed = false) {
    TagRun run = read_run(reply, at);
    // A tag such as <parameters> may wrap the arguments.
    while (run.tags.empty() && run.next.opens(Element::Other) && !is_declared(run.next.word))
      run = read_run(reply, run.next.end);
    const CallTag& next = run.next;
    const bool is_closed = run.closes(Element::Call) || run.closes(Element::Function);
    if (next.kind == Kind::Unfinished) return Status::Open;
    if (next.names(Element::Parameter) && is_wrapper(next.name) && !keys_.empty() && !is_declared(next.name)) {
      needs_whole_ = true;
      if (!reply.is_whole) return Status::Open;
      if (read_json_arguments(reply, next.end)) return Status::Closed;
    }
    if ((next.names(Element::Parameter) && !run.closes(Element::Call)) ||
        (!is_closed && next.opens(Element::Other) && is_declared(next.word))) {
      announce();
      begin_argument(reply, next);
      return std::nullopt;
    }
    if (is_closed && (run.closes(Element::Call) || next.begin < reply.text.size() || reply.turn_ended)) {
      announce();
      writer_.close(position_ = run.end);
      return Status::Closed;
    }
    needs_whole_ = true;
    if (!reply.is_whole) return Status::Open;
    if (read_json_arguments(reply, next.begin)) return Status::Closed;
    if (is_guessed || keys_.size() != 1 || next.kind != Kind::None || next.begin == reply.text.size())
      return Status::NoCall;
    // The text can only be meant as the tool's one argument.
    announce();
    begin_argument(reply, {.element = Element::Parameter, .name = keys_[0], .begin = at, .end = at}, true);
    return std::nullopt;
  }

  // Gives the value at `at` if closing tags or the end of the turn follow it, and moves past them.
  Value read_json(const ReplyText& reply, std::size_t at) {
    at = skip_spaces(reply.text, at);
    if (reply.text.substr(at).starts_with("```")) at = std::min(reply.text.find('\n', at), reply.text.size());
    const std::optional<Literal> literal = read_literal(reply.text.substr(at), true);
    if (!literal) return {};
    const std::size_t end =
        std::min(reply.text.find_first_not_of("})`> \t\r\n", at + literal->length), reply.text.size());
    const TagRun run = read_run(reply, end);
    const bool is_last = run.next.begin == reply.text.size() && reply.turn_ended;
    if (!is_last && !run.closes(Element::Call) && !run.closes(Element::Function) && !run.next.opens(Element::Call))
      return {};
    position_ = run.end;
    return jinja::try_parse_json(literal->json);
  }

  // The arguments may stand under a key of their own, or beside the tool's name.
  [[nodiscard]] Value arguments_in(const Value& object, bool has_name) const {
    jinja::Entries entries = object.as_dict();
    std::erase_if(entries, [&](const auto& entry) {
      const bool is_name = entry.first == "name" || entry.first == "function";
      return (is_name && entry.second == Value::string(name_) && !is_declared(entry.first)) ||
             (has_name &&
              (entry.first == "name" || ((entry.first == "type" || entry.first == "id") && !is_declared(entry.first))));
    });
    const bool is_wrapped = entries.size() == 1 && is_wrapper(entries[0].first) &&
                            (!is_declared(entries[0].first) || (has_name && entries[0].second.is(Value::Type::Dict)));
    if (!is_wrapped) return Value::dict(std::move(entries));
    return entries[0].second.truthy() ? as_arguments(entries[0].second) : Value::dict({});
  }

  bool read_json_arguments(const ReplyText& reply, std::size_t at) {
    const Value object = read_json(reply, at);
    const Value arguments = object.is(Value::Type::Dict) ? arguments_in(object, false) : Value();
    if (!arguments.is(Value::Type::Dict)) return false;
    announce();
    writer_.close_with(jinja::to_json(arguments), position_);
    return true;
  }

  // The form of Qwen3 and before, {"name": ..., "arguments": ...}, or a list of such.
  bool read_json_calls(const ReplyText& reply, std::size_t at) {
    const Value whole = read_json(reply, at);
    std::vector<std::pair<std::string, std::string>> calls;
    for (const Value& item : whole.is(Value::Type::List) ? whole.as_list() : jinja::List{whole}) {
      const Value call = item.member("function").is(Value::Type::Dict) ? item.member("function") : item;
      const Value name = call.member("name").truthy() ? call.member("name") : call.member("function");
      if (!name.is(Value::Type::String) || !name.truthy()) return false;
      set_tool(name.as_string(), at, at);
      const Value arguments = arguments_in(call, call.member("name").truthy());
      if (!arguments.is(Value::Type::Dict) || (!schemas_.contains(name_) && !call.has_key("arguments"))) return false;
      calls.emplace_back(name_, jinja::to_json(arguments));
    }
    for (const auto& [name, arguments] : calls) {
      writer_.announce(name, at, at);
      writer_.close_with(arguments, position_);
    }
    return !calls.empty();
  }

  // With a bracket missing, as in `<parameter=ids: [1]`, the tag runs on into the value.
  void begin_argument(const ReplyText& reply, CallTag tag, bool is_implied = false) {
    std::string key(tag.element == Element::Other ? tag.word : tag.name);
    const std::size_t stop = key.find_first_of(":= \"'");
    if (!is_implied && !is_declared(key) && stop != std::string::npos && is_declared(key.substr(0, stop))) {
      const std::size_t value = key.find_first_not_of(":= \"'", stop);
      if (value != std::string::npos) {
        tag.end = static_cast<std::size_t>(tag.name.data() - reply.text.data()) + key.find_first_not_of(":= ", stop);
      }
      key.resize(stop);
    }
    const auto is_awaited = [this](std::string_view other) {
      return (keys_.empty() || is_declared(other)) && !writer_.has_argument(other);
    };
    if (key.empty() && std::ranges::count_if(keys_, is_awaited) == 1) key = *std::ranges::find_if(keys_, is_awaited);
    position_ = tag.end;
    at_value_start_ = true;
    writer_.begin_argument(key, ArgumentWriter(property_types(schema_, key)), position_);
    value_.emplace(reply, tag, key, is_awaited);
  }

  // One line break after the tag frames the value, and all other whitespace is data.
  void add_text(const ReplyText& reply, std::size_t end) {
    if (end <= position_) return;
    if (std::exchange(at_value_start_, false) && reply.text[position_] == '\n') ++position_;
    writer_.add_text(reply.text.substr(position_, end - position_), end);
    position_ = end;
  }

  std::size_t begin_;
  bool needs_whole_ = false;
  std::string name_;
  std::size_t name_begin_ = 0;
  std::size_t name_end_ = 0;
  Value schema_;
  std::vector<std::string> keys_;
  std::optional<ValueBounds> value_;
  bool at_value_start_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_free_call(const jinja::Variables& schemas, std::size_t begin) {
  return std::make_unique<FreeCall>(schemas, begin);
}

}  // namespace outrider
