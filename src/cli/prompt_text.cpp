#include "cli/prompt_text.h"

#include <cerrno>
#include <memory>
#include <stdexcept>
#include <system_error>

#include "text/utf8.h"
#include "vision/decode.h"

namespace outrider::cli {
namespace {

constexpr std::size_t kMaxPromptBytes = std::size_t{32} << 20;

}  // namespace

std::string read_prompt(std::FILE* stream, const std::string& name) {
  std::string text;
  for (int c = std::getc(stream); c != EOF; c = std::getc(stream)) {
    if (c == '\n' && text.ends_with('\r')) text.pop_back();
    text.push_back(static_cast<char>(c));
    if (text.size() > kMaxPromptBytes) throw std::runtime_error(name + " is over the limit of 32 MiB");
  }
  if (std::ferror(stream) != 0) throw std::system_error(errno, std::generic_category(), name);
  if (text.find('\0') != std::string::npos || to_valid_utf8(text) != text) {
    throw std::runtime_error(name + " is not UTF-8 text; convert it, for example with iconv");
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  text.erase(text.find_last_not_of('\n') + 1);
  return text;
}

std::string read_text_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw std::system_error(errno, std::generic_category(), path);
  return read_prompt(file.get(), path);
}

std::string read_prompt_file(const std::string& path) {
  std::string text = read_text_file(path);
  if (text.empty()) throw std::runtime_error(path + " is empty");
  return text;
}

std::string read_image_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string bytes(vision::kMaxImageBytes + 1, '\0');
  if (file) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) throw std::system_error(errno, std::generic_category(), path);
  bytes.shrink_to_fit();
  try {
    vision::upright_size(bytes);
  } catch (const vision::BadImage& error) {
    throw std::runtime_error(path + " " + error.what());
  }
  return bytes;
}

}  // namespace outrider::cli
