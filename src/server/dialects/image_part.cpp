#include "server/dialects/image_part.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/beast/core/detail/base64.hpp>
#include <optional>
#include <stdexcept>
#include <string>

#include "server/api_error.h"

namespace outrider {
namespace {

constexpr int kLowDetailTokens = 256;  // 512 x 512 pixels, as OpenAI has it

std::optional<std::string> decode_plain(std::string_view code) {
  code = code.substr(0, code.find_last_not_of('=') + 1);
  std::string bytes(code.size() / 4 * 3 + 3, '\0');
  const auto [written, read] = boost::beast::detail::base64::decode(bytes.data(), code.data(), code.size());
  bytes.resize(written);
  return read == code.size() ? std::optional(std::move(bytes)) : std::nullopt;
}

// Tools wrap base64 in lines, or use the alphabet for URLs.
std::optional<std::string> decode_base64(std::string_view code) {
  if (std::optional<std::string> bytes = decode_plain(code)) return bytes;
  std::string plain(code);
  std::erase_if(plain, [](char c) { return c == '\n' || c == '\r' || c == ' '; });
  std::ranges::replace(plain, '-', '+');
  std::ranges::replace(plain, '_', '/');
  return decode_plain(plain);
}

// An SVG file is text, which the model reads as such.
bool is_image_type(std::string_view type) { return type.starts_with("image/") && !type.starts_with("image/svg"); }

}  // namespace

bool is_base64(std::string_view text) {
  return (text.size() % 4 == 0 || text.size() > 256) && std::ranges::all_of(text, [](char c) {
           return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '/' && c <= '9') || c == '+' || c == '=' ||
                  c == '\n' || c == '\r';
         });
}

bool is_data_url(std::string_view text) {
  return text.starts_with("data:") && text.substr(0, 200).find(";base64,") != std::string_view::npos;
}

std::string_view find_image_data(const Field& part, bool is_file) {
  for (const Field& holder : {part, part.peek("image_url"), part.peek("source"), part.peek("file")}) {
    const bool is_image =
        !is_file || std::ranges::any_of(kMediaTypeKeys, [&](auto key) { return is_image_type(holder.peek_text(key)); });
    for (const char* key : {"image_url", "url", "file_data", "image", "data", "base64", "blob"}) {
      const std::string_view text = holder.peek_text(key);
      if (is_data_url(text) && (!is_file || is_image_type(text.substr(5)))) return text;
      if (text.empty() || !is_image || std::string_view(key).ends_with("url")) continue;
      if (holder.peek_text("type") == "base64" || is_base64(text)) return text;
    }
  }
  return {};
}

std::shared_ptr<const vision::Image> read_image_data(const Field& part, std::string_view data,
                                                     const vision::ImageReader& reader) {
  std::optional<std::string> file = decode_base64(is_data_url(data) ? data.substr(data.find(";base64,") + 8) : data);
  if (!file) part.reject("is an image whose data is not base64");
  const bool is_low = part.peek_text("detail") == "low" || part.peek("image_url").peek_text("detail") == "low";
  std::shared_ptr<const vision::Image> image;
  try {
    image = reader.read(std::move(*file), part.path(), is_low ? kLowDetailTokens : reader.max_tokens());
  } catch (const std::invalid_argument& error) {
    throw ApiError(400, error.what(), "invalid_image", part.path());
  } catch (const vision::TooManyImages& error) {
    throw ApiError(429, error.what(), "queue_full");
  }
  if (image->is_shrunk() && part.peek("transformations").peek_text("oversized_image") == "error") {
    part.reject(fmt::format("is an image of over {} tokens, and its oversized_image is error", reader.max_tokens()));
  }
  return image;
}

}  // namespace outrider
