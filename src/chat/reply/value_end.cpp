#include "chat/reply/value_end.h"

#include <algorithm>
#include <utility>

namespace outrider {

ValueEndings::ValueEndings(const std::vector<std::string>& keys) {
  const auto add = [&](const std::string& closing, const std::string& next_tag) {
    endings_.push_back({.text = closing + next_tag, .next_tag = closing.size()});
  };
  // The usual ending is settled at its slash, so that a mask can still ask for an argument that is missing.
  for (const char* closing : {"\n</parameter>", "\n</parameter>\n", "\n</parameter>\n\n"}) {
    add(closing, "</");
    add(closing, "<parameter=");
  }
  add("</parameter>\n", "</function>");
  add("</parameter>\n", "<parameter=");
  add("\n", "</function>\n</tool_call>");
  for (const std::string& key : keys) {
    const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '<' && c != '>'; };
    if (std::ranges::all_of(key, plain)) add("\n", "<parameter=" + key + ">");
  }
  std::ranges::sort(endings_, {}, &Ending::text);
}

std::span<const ValueEndings::Ending> ValueEndings::beginning_with(std::string_view text) const {
  const auto start = [&](const Ending& ending) { return std::string_view(ending.text).substr(0, text.size()); };
  const auto found = std::ranges::equal_range(endings_, text, {}, start);
  return {found.begin(), found.end()};
}

ValueEnd::Step ValueEnd::feed(char byte, const ValueEndings& endings) {
  const bool was_quoting = quoting_;
  const std::string_view line = quoting_ ? "\n</function>" : "\n<function=";
  matched_ = byte == line[matched_] ? matched_ + 1 : static_cast<std::size_t>(byte == '\n');
  if (matched_ == line.size()) {
    quoting_ = !quoting_;
    matched_ = 0;
  }
  held_ += byte;
  for (std::size_t at = 0; at < held_.size() && !was_quoting; ++at) {
    if (held_[at] != '\n' && held_[at] != '<') continue;
    const auto possible = endings.beginning_with(std::string_view(held_).substr(at));
    if (possible.empty()) continue;
    Step step{.text = held_.substr(0, at)};
    held_.erase(0, at);
    if (possible[0].text == held_) step.next_tag = std::string_view(possible[0].text).substr(possible[0].next_tag);
    return step;
  }
  return {.text = std::exchange(held_, {})};
}

}  // namespace outrider
