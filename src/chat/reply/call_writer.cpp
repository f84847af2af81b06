#include "chat/reply/call_writer.h"

#include <algorithm>
#include <utility>

#include "chat/jinja/print.h"

namespace outrider {
namespace {

using Kind = ReplyEvent::Kind;

std::string member_start(const char* separator, std::string_view key) {
  std::string json = separator + std::string("\"");
  jinja::append_json_escaped(json, key);
  return json + "\": ";
}

}  // namespace

void CallWriter::announce(std::string name, std::size_t begin, std::size_t end) {
  announced_ = true;
  reported_ = end;
  pieces_.push_back({.kind = Kind::CallStart, .text = std::move(name), .begin = begin, .end = end});
}

void CallWriter::begin_argument(const std::string& key, ArgumentWriter writer, std::size_t end) {
  end_argument(end);
  const auto [value, fresh] = values_.try_emplace(key);
  if (fresh) add_json(member_start(values_.size() == 1 ? "{" : ", ", key), end);
  if (!fresh) earlier_value_ = std::exchange(value->second, {});
  key_ = key;
  argument_ = std::move(writer);
}

void CallWriter::add_text(std::string_view text, std::size_t end) {
  if (text.empty()) return;
  const std::string json = argument_->push(text);
  values_[key_] += json;
  if (!earlier_value_) add_json(json, end);
}

void CallWriter::end_argument(std::size_t end) {
  if (!argument_) return;
  const std::string json = argument_->finish();
  const std::string& value = values_[key_] += json;
  if (earlier_value_ != value) add_json(earlier_value_ ? member_start(", ", key_) + value : json, end);
  earlier_value_.reset();
  argument_.reset();
}

void CallWriter::close(std::size_t end) {
  end_argument(end);
  close_with(values_.empty() ? "{}" : "}", end);
}

void CallWriter::close_with(const std::string& arguments, std::size_t end) {
  add_json(arguments, end);
  pieces_.push_back({.kind = Kind::CallEnd, .begin = reported_, .end = reported_});
}

void CallWriter::add_json(const std::string& json, std::size_t end) {
  if (json.empty()) return;
  if (pieces_.empty() || pieces_.back().kind != Kind::CallArguments) {
    pieces_.push_back({.kind = Kind::CallArguments, .begin = reported_});
  }
  reported_ = std::max(reported_, end);
  pieces_.back().text += json;
  pieces_.back().end = reported_;
}

std::vector<ReplyPiece> CallWriter::take() { return std::exchange(pieces_, {}); }

}  // namespace outrider
