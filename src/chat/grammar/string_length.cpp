#include "chat/grammar/string_length.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace outrider {
namespace {

constexpr std::string_view kArgumentEnd = "\n</parameter>";

bool starts_character(char c) { return (static_cast<unsigned char>(c) & 0xC0U) != 0x80; }

JsonTypes type_beginning_with(char c) {
  if (c == '[' || c == '{') return c == '[' ? kJsonArray : kJsonObject;
  if (c == 't' || c == 'f') return kJsonBoolean;
  if (c == 'n') return kJsonNull;
  return c == '-' || (c >= '0' && c <= '9') ? kJsonInteger : 0;
}

}  // namespace

std::string LengthLimits::probe() const { return fmt::format("{}{},{},{};", kProbeStart, least, most, argument_types); }

std::optional<std::size_t> CountedString::read(std::string_view bytes) {
  std::size_t count = 0;
  while (count < bytes.size() && !ended_) {
    const char c = bytes[count++];
    if (!(limits_.argument_types != 0 ? read_argument(c) : read_json(c))) return std::nullopt;
  }
  return count;
}

// The grammar allows only escapes of two bytes. Such a character counts when it is whole, and needs room to begin.
bool CountedString::read_json(char c) {
  ended_ = c == '"' && !escaped_;
  if (ended_) return length_ >= limits_.least;
  escaped_ = c == '\\' && !escaped_;
  if (escaped_) return room() > 0;
  length_ += starts_character(c) ? 1 : 0;
  return room() >= 0;
}

// An argument of another type has no limits.
bool CountedString::read_argument(char c) {
  if (length_ == 0) {
    const JsonTypes other = type_beginning_with(c) & limits_.argument_types;
    if (other == kJsonNull) word_ = "null\n</parameter>";
    if (other == kJsonBoolean) word_ = c == 't' ? "true\n</parameter>" : "false\n</parameter>";
    ended_ = other != 0 && word_.empty();
    if (ended_) return true;
  }
  const bool is_word = word_.starts_with(c);
  word_ = is_word ? word_.substr(1) : "";
  length_ += starts_character(c) ? 1 : 0;
  end_matched_ = c == kArgumentEnd[end_matched_] ? end_matched_ + 1 : static_cast<int>(c == kArgumentEnd[0]);
  ended_ = end_matched_ == std::ssize(kArgumentEnd);
  if (is_word) return true;
  // Where the string is too short to end, what looks like the closing tag has to fit as text.
  const int length = length_ - end_matched_;
  return length >= limits_.least ? length <= limits_.most : !ended_ && room() >= 0;
}

TokenLengths::TokenLengths(std::vector<std::string> tokens) : tokens_(std::move(tokens)) {
  for (TokenId token = 0; token < std::ssize(tokens_); ++token) {
    if (to_valid_utf8(tokens_[token]) != tokens_[token]) fragments_.push_back(token);
    if (tokens_[token].find_first_of("\"\\\n>") != std::string::npos) {
      delimiters_.push_back(token);
      continue;
    }
    const auto length = static_cast<std::size_t>(std::ranges::count_if(tokens_[token], starts_character));
    by_length_.resize(std::max(by_length_.size(), length + 1));
    by_length_[length].push_back(token);
  }
}

void TokenLengths::remove_broken(const Utf8Check& text, std::span<std::uint32_t> mask) const {
  std::vector<TokenId> kept;
  for (const TokenId token : fragments_) {
    if (has_token(mask, token) && Utf8Check(text).read(tokens_[token])) kept.push_back(token);
    remove_token(mask, token);
  }
  if (text.in_character()) std::ranges::fill(mask, 0);
  for (const TokenId token : kept) mask[token / 32] |= 1U << (token % 32);
}

void TokenLengths::remove_misfits(const CountedString& string, std::span<std::uint32_t> mask) const {
  const auto check = [&](TokenId token) {
    if (has_token(mask, token) && !CountedString(string).read(tokens_[token])) remove_token(mask, token);
  };
  std::ranges::for_each(delimiters_, check);
  for (int length = static_cast<int>(by_length_.size()) - 1; length >= 0 && length > string.room(); --length) {
    for (const TokenId token : by_length_[length])
      string.may_be_other_text() ? check(token) : remove_token(mask, token);
  }
}

std::vector<TokenId> TokenLengths::risky(std::span<const LengthLimits> limits) const {
  std::vector<TokenId> found;
  for (const TokenId token : delimiters_) {
    const std::string_view bytes = tokens_[token];
    const auto breaks = [&](const LengthLimits& limit) {
      const char opener = limit.argument_types != 0 ? '\n' : '"';
      for (std::size_t at = bytes.find(opener); at != std::string_view::npos; at = bytes.find(opener, at + 1)) {
        if (!CountedString(limit).read(bytes.substr(at + 1))) return true;
      }
      return false;
    };
    if (std::ranges::any_of(limits, breaks)) found.push_back(token);
  }
  return found;
}

}  // namespace outrider
