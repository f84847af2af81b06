#include "chat/jinja/text.h"

#include <algorithm>

#include "chat/jinja/strings.h"
#include "chat/jinja/value.h"

namespace outrider::jinja {

Text Text::own(std::string bytes) {
  Text text(std::move(bytes));
  if (!text.bytes_.empty()) text.own_.push_back({0, text.bytes_.size()});
  return text;
}

bool Text::is_own() const { return bytes_.empty() || (!own_.empty() && own_[0].end - own_[0].begin == bytes_.size()); }

Text Text::slice(std::string_view part) const {
  Text text;
  text.append(*this, part);
  return text;
}

Text& Text::append(const Text& other, std::string_view part) {
  if (part.empty()) return *this;
  const auto begin = static_cast<std::size_t>(part.data() - other.bytes_.data());
  const std::size_t end = begin + part.size();
  for (auto span = std::ranges::upper_bound(other.own_, begin, {}, &Span::end);
       span != other.own_.end() && span->begin < end; ++span) {
    const std::size_t first = bytes_.size() + std::max(span->begin, begin) - begin;
    if (own_.empty() || own_.back().end < first) own_.push_back({.begin = first});
    own_.back().end = bytes_.size() + std::min(span->end, end) - begin;
  }
  bytes_ += part;
  check_bytes(bytes_.size() + (own_.size() * sizeof(Span)));
  return *this;
}

Text Text::replace(std::string_view old, const Text& with, std::int64_t limit) const {
  const std::vector<std::string_view> parts = split(bytes_, old, limit);
  Text out = slice(parts[0]);
  for (std::size_t i = 1; i < parts.size(); ++i) out.append(with).append(*this, parts[i]);
  return out;
}

Text Text::map(std::string (*change)(std::string_view)) const {
  const std::string_view bytes = bytes_;
  Text out;
  std::size_t at = 0;
  for (const Span& span : own_) {
    out.append(Text(change(bytes.substr(at, span.begin - at))));
    out.append(own(change(bytes.substr(span.begin, span.end - span.begin))));
    at = span.end;
  }
  out.append(Text(change(bytes.substr(at))));
  return out;
}

}  // namespace outrider::jinja
