#include "text/utf8.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <utility>

namespace outrider {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// 0 if the byte cannot begin a character.
std::size_t sequence_length(unsigned char lead) {
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  if (lead < 0xE0) return 2;
  return lead < 0xF0 ? 3 : 4;
}

// The range of the second byte rules out overlong forms, surrogates and everything past U+10FFFF.
bool continues(unsigned char before, unsigned char byte) {
  if ((before == 0xE0 && byte < 0xA0) || (before == 0xF0 && byte < 0x90)) return false;
  if ((before == 0xED && byte > 0x9F) || (before == 0xF4 && byte > 0x8F)) return false;
  return byte >= 0x80 && byte <= 0xBF;
}

// 0xd800 or 0xdc00 if a \u escape of that half of a surrogate pair begins the text.
unsigned surrogate_half(std::string_view text) {
  unsigned unit = 0;
  if (text.size() >= 6 && text.starts_with("\\u")) std::from_chars(text.data() + 2, text.data() + 6, unit, 16);
  return (unit & 0xf800U) == 0xd800 ? unit & 0xfc00U : 0;
}

}  // namespace

std::string Utf8Decoder::push(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    if (!held_.empty() && !continues(held_.back(), byte)) text += finish();
    if (byte < 0x80) {
      text += c;
      continue;
    }
    held_ += c;
    const std::size_t length = sequence_length(static_cast<unsigned char>(held_[0]));
    if (held_.size() < length) continue;
    text += length == 0 ? kReplacement : held_;
    held_.clear();
  }
  return text;
}

std::string Utf8Decoder::finish() {
  if (held_.empty()) return {};
  held_.clear();
  return std::string(kReplacement);
}

std::string to_valid_utf8(std::string_view bytes) {
  Utf8Decoder decoder;
  std::string text = decoder.push(bytes);
  text += decoder.finish();
  return text;
}

bool Utf8Check::read(std::string_view bytes) {
  return std::ranges::all_of(bytes, [this](unsigned char byte) {
    const unsigned char before = std::exchange(last_byte_, byte);
    if (bytes_due_ > 0) {
      --bytes_due_;
      return continues(before, byte);
    }
    bytes_due_ = static_cast<int>(sequence_length(byte)) - 1;
    return bytes_due_ >= 0;
  });
}

void replace_lone_surrogates(std::string& json) {
  const std::string_view text = json;
  for (std::size_t at = text.find('\\'); at != std::string_view::npos; at = text.find('\\', at + 2)) {
    const unsigned half = surrogate_half(text.substr(at));
    if (half == 0xd800 && surrogate_half(text.substr(at + 6)) == 0xdc00) {
      at += 6;
    } else if (half != 0) {
      std::copy_n("fffd", 4, &json[at + 2]);
    }
  }
}

}  // namespace outrider
