#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace outrider::jinja {

// A string that knows which of its bytes are the template's own, and so did not come from a request. A template cannot
// tell the two apart. Bytes count as a request's unless they are marked, so a lost mark never grants anything.
class Text {
 public:
  struct Span {
    std::size_t begin = 0;
    std::size_t end = 0;
  };

  Text() = default;
  explicit Text(std::string bytes) : bytes_(std::move(bytes)) {}
  static Text own(std::string bytes);

  [[nodiscard]] const std::string& str() const { return bytes_; }
  // They ascend, and never touch.
  [[nodiscard]] const std::vector<Span>& own_spans() const { return own_; }
  [[nodiscard]] bool is_own() const;

  // Wherever a `part` is asked for, it is a view into the str() of that text.
  [[nodiscard]] Text slice(std::string_view part) const;
  Text& append(const Text& other, std::string_view part);
  Text& append(const Text& other) { return append(other, other.str()); }

  // A negative limit is none.
  [[nodiscard]] Text replace(std::string_view old, const Text& with, std::int64_t limit = -1) const;
  // `change` must treat each character by itself.
  [[nodiscard]] Text map(std::string (*change)(std::string_view)) const;

 private:
  std::string bytes_;
  std::vector<Span> own_;
};

}  // namespace outrider::jinja
