#include "cli/check/findings.h"

#include <fmt/format.h>

#include <exception>

#include "cli/console.h"

namespace outrider::cli {
namespace {

void print_line(std::string_view verdict, std::string_view subject, std::string_view text) {
  print(stdout, fmt::format("{:<6}{:<17}{}\n", verdict, subject, one_line(text)));
}

}  // namespace

void Findings::tell(std::string_view subject, std::string_view text) { print_line("", subject, text); }

void Findings::judge(std::string_view subject, bool is_plausible, std::string_view text) {
  if (!is_plausible) failed_.emplace_back(subject);
  print_line(is_plausible ? "ok" : "FAIL", subject, text);
}

void Findings::attempt(std::string_view subject, const std::function<void()>& examine) {
  try {
    examine();
  } catch (const std::exception& error) {
    judge(subject, false, error.what());
  }
}

}  // namespace outrider::cli
