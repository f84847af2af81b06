#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace outrider::cli {

// The lines of `outrider check`'s report. Each is printed at once, so a crash leaves those before it.
class Findings {
 public:
  // For a fact, or a figure that says nothing about right and wrong.
  static void tell(std::string_view subject, std::string_view text);
  void judge(std::string_view subject, bool is_plausible, std::string_view text);
  // An exception counts as a failure of the subject, and the other checks go on.
  void attempt(std::string_view subject, const std::function<void()>& examine);

  [[nodiscard]] const std::vector<std::string>& failed() const { return failed_; }

 private:
  std::vector<std::string> failed_;
};

}  // namespace outrider::cli
