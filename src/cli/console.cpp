#include "cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace outrider::cli {
namespace {

bool is_control(unsigned char c) { return c < ' ' || c == 0x7F; }

}  // namespace

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

void print(std::FILE* stream, std::string_view text) {
  std::string shown(text);
  if (is_terminal(stream)) std::erase_if(shown, [](char c) { return is_control(c) && c != '\n' && c != '\t'; });
  if (std::fwrite(shown.data(), 1, shown.size(), stream) != shown.size() || std::fflush(stream) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  }
}

std::string one_line(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, is_control, ' ');
  return line;
}

void note(std::string_view line) { std::fputs((one_line(line) + "\n").c_str(), stderr); }

}  // namespace outrider::cli
