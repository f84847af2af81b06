#pragma once

#include <cstdio>
#include <string>

namespace outrider::cli {

// Reads up to 32 MiB of UTF-8. A byte order mark, CRLF line ends and line ends after the last line make no difference.
// Errors begin with `name`.
std::string read_prompt(std::FILE* stream, const std::string& name);
std::string read_text_file(const std::string& path);
// Also refuses an empty file.
std::string read_prompt_file(const std::string& path);
// Reads a file or a pipe, and checks its header. Errors begin with `path`.
std::string read_image_file(const std::string& path);

}  // namespace outrider::cli
