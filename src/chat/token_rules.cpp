#include "chat/token_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace outrider {
namespace {

void set_bit(std::span<std::uint32_t> mask, TokenId token, bool value) {
  const auto word = static_cast<std::size_t>(token) / 32;
  const std::uint32_t bit = 1U << (static_cast<unsigned>(token) % 32);
  if (word < mask.size()) mask[word] = value ? mask[word] | bit : mask[word] & ~bit;
}

class TokenConstraint final : public Constraint {
 public:
  TokenConstraint(const Request& request, TokenRules rules, int vocabulary)
      : rules_(std::move(rules)),
        inner_(request.constraint),
        stop_tokens_(request.stop_tokens),
        always_((vocabulary + 31) / 32),
        text_(rules_.no_repeat_ngram > 0 ? request.prompt : std::vector<TokenId>()),
        prompt_size_(text_.size()) {
    for (TokenId token = 0; token < vocabulary; ++token) set_bit(always_, token, rules_.allowed.empty());
    for (const TokenId token : rules_.allowed) set_bit(always_, token, true);
    for (const std::vector<TokenId>& sequence : rules_.banned) {
      if (sequence.size() == 1) set_bit(always_, sequence[0], false);
    }
    std::erase_if(rules_.banned, [](const std::vector<TokenId>& sequence) { return sequence.size() < 2; });
    if (rules_.banned.size() > kMaxBannedSequences) {
      throw std::invalid_argument(
          fmt::format("bad_words: at most {} sequences of several tokens can be banned", kMaxBannedSequences));
    }
  }

  bool fill_mask(std::span<std::uint32_t> mask) override {
    const bool masked = inner_ && inner_->fill_mask(mask);
    std::vector<std::uint32_t> both = own_mask();
    both.resize(mask.size());
    for (std::size_t i = 0; masked && i < both.size(); ++i) both[i] &= mask[i];
    gives_way_ = std::ranges::all_of(both, [](std::uint32_t word) { return word == 0; });
    if (*gives_way_) return masked;
    std::ranges::copy(both, mask.begin());
    return true;
  }

  bool accept(TokenId token) override {
    std::vector<std::uint32_t> mask = own_mask();
    const auto index = static_cast<std::size_t>(token);
    if (index / 32 >= mask.size() || ((mask[index / 32] >> (index % 32)) & 1U) == 0) {
      if (!gives_way_) fill_mask(mask);
      if (!*gives_way_) return false;
    }
    if (inner_ && !inner_->accept(token)) return false;
    text_.push_back(token);
    gives_way_.reset();
    return true;
  }

  void undo(int count) override {
    if (inner_) inner_->undo(count);
    text_.resize(text_.size() - std::min<std::size_t>(count, text_.size() - prompt_size_));
    gives_way_.reset();
  }

 private:
  [[nodiscard]] std::vector<std::uint32_t> own_mask() const {
    std::vector<std::uint32_t> mask = always_;
    const std::span<const TokenId> text = text_;
    const std::span<const TokenId> reply = text.subspan(prompt_size_);
    // Bans the last token of a run if `before` ends with the others.
    const auto ban_last = [&](std::span<const TokenId> run, std::span<const TokenId> before) {
      const std::size_t lead = run.size() - 1;
      if (lead <= before.size() && std::ranges::equal(run.first(lead), before.last(lead))) {
        set_bit(mask, run.back(), false);
      }
    };
    if (reply.empty()) {
      for (const TokenId token : rules_.banned_first) set_bit(mask, token, false);
    }
    if (std::ssize(reply) < rules_.min_tokens.value_or(0)) {
      for (const TokenId token : stop_tokens_) set_bit(mask, token, false);
    }
    for (const std::vector<TokenId>& sequence : rules_.banned) ban_last(sequence, reply);
    const auto length = static_cast<std::size_t>(rules_.no_repeat_ngram.value_or(0));
    for (std::size_t at = 0; length > 0 && at + length <= text.size(); ++at) ban_last(text.subspan(at, length), text);
    return mask;
  }

  TokenRules rules_;
  std::shared_ptr<Constraint> inner_;
  std::vector<TokenId> stop_tokens_;
  std::vector<std::uint32_t> always_;  // what does not depend on the place
  std::vector<TokenId> text_;          // the reply so far, after the prompt if repeats are banned
  std::size_t prompt_size_;
  std::optional<bool> gives_way_;  // at the next token, once that is known
};

}  // namespace

void add_token_rules(Request& request, TokenRules rules, int vocabulary) {
  const auto own_stops = std::ssize(request.stop_tokens);
  const bool ignore_eos = rules.ignore_eos;
  request.stop_tokens.insert(request.stop_tokens.end(), rules.stop_tokens.begin(), rules.stop_tokens.end());
  const bool any = rules.min_tokens > 0 || !rules.allowed.empty() || !rules.banned_first.empty() ||
                   !rules.banned.empty() || rules.no_repeat_ngram > 0;
  if (any) request.constraint = std::make_shared<TokenConstraint>(request, std::move(rules), vocabulary);
  // As in vLLM, min_tokens holds back the model's own stop tokens even if they would not end the reply.
  if (ignore_eos) request.stop_tokens.erase(request.stop_tokens.begin(), request.stop_tokens.begin() + own_stops);
}

}  // namespace outrider
