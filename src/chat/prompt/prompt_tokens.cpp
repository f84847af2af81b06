#include "chat/prompt/prompt_tokens.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <random>

#include "chat/jinja/strings.h"

namespace outrider {
namespace {

constexpr std::size_t kQuickBytes = 1 << 20;
constexpr std::size_t kQuickBytesPerToken = 8;
constexpr std::size_t kSamples = 128;
constexpr std::size_t kSampleBytes = 2048;

// Some vocabularies add runs of whitespace, which are text like any other.
bool is_blank(std::string_view spelling) { return jinja::strip(spelling).empty(); }

void append_text(const Tokenizer& tokenizer, std::string_view text, std::vector<TokenId>& tokens) {
  const char* from = text.data();
  const auto append_up_to = [&](const char* end) {
    const std::vector<TokenId> plain = tokenizer.encode_plain({from, end});
    tokens.insert(tokens.end(), plain.begin(), plain.end());
  };
  for (const Tokenizer::Piece& piece : tokenizer.split_added(text)) {
    if (!piece.added || !is_blank(piece.text)) continue;
    append_up_to(piece.text.data());
    tokens.push_back(*piece.added);
    from = piece.text.data() + piece.text.size();
  }
  if (!text.empty()) append_up_to(text.data() + text.size());
}

}  // namespace

std::vector<TokenId> encode_prompt(const Tokenizer& tokenizer, const jinja::Text& prompt) {
  const std::string_view text = prompt.str();
  std::vector<TokenId> tokens;
  const auto* from = text.begin();
  for (const auto& [begin, end] : prompt.own_spans()) {
    for (const Tokenizer::Piece& piece : tokenizer.split_added(text.substr(begin, end - begin))) {
      if (!piece.added || is_blank(piece.text)) continue;
      append_text(tokenizer, {from, piece.text.begin()}, tokens);
      tokens.push_back(*piece.added);
      from = piece.text.end();
    }
  }
  append_text(tokenizer, {from, text.end()}, tokens);
  return tokens;
}

FarTooLong::FarTooLong(std::size_t estimate, int context_tokens)
    : PromptTooLong(
          fmt::format("the prompt has about {} tokens, which do not fit in a context of {}", estimate, context_tokens)),
      estimated_tokens(static_cast<int>(std::min<std::size_t>(estimate, std::numeric_limits<int>::max()))) {}

void refuse_far_too_long(const Tokenizer& tokenizer, std::span<const std::string_view> texts, int context_tokens) {
  const auto context = static_cast<std::size_t>(context_tokens);
  std::size_t bytes = 0;
  for (const std::string_view text : texts) bytes += text.size();
  if (bytes <= std::max(kQuickBytes, kQuickBytesPerToken * context)) return;

  // Each sample lies anywhere in its share of the text, so that text with a period cannot fall between them.
  const std::size_t share = bytes / kSamples;
  std::minstd_rand random(bytes);
  std::size_t tokens = 0;
  std::size_t passed = 0;
  for (std::size_t i = 0; i < kSamples; ++i) {
    const std::size_t begin = (i * share) + (random() % (share - kSampleBytes));
    for (; passed + texts.front().size() <= begin; texts = texts.subspan(1)) passed += texts.front().size();
    std::string sample(texts.front().substr(begin - passed, kSampleBytes));
    for (std::size_t next = 1; sample.size() < kSampleBytes; ++next) {
      sample += texts[next].substr(0, kSampleBytes - sample.size());
    }
    tokens += tokenizer.encode(sample).size();
  }
  const std::size_t estimate = tokens * bytes / (kSamples * kSampleBytes);
  if (estimate > context) throw FarTooLong(estimate, context_tokens);
}

}  // namespace outrider
