#include "chat/grammar/reply_constraint.h"

#include <algorithm>
#include <stdexcept>

#include "chat/grammar/gbnf_matcher.h"
#include "chat/grammar/matcher.h"
#include "chat/markup.h"

namespace outrider {
namespace {

class ReplyConstraint : public Constraint {
 public:
  ReplyConstraint(const Tokenizer& tokenizer, const std::shared_ptr<const grammar::TokenIndex>& index, ReplyRules rules)
      : tokenizer_(tokenizer),
        markup_(find_markup(tokenizer)),
        rules_(std::move(rules)),
        line_break_(tokenizer.encode_plain("\n").at(0)),
        blank_line_(tokenizer.encode_plain("\n\n").at(0)) {
    if (rules_.answer) answer_ = std::make_unique<grammar::Matcher>(rules_.answer, index);
    if (rules_.gbnf_answer) answer_ = grammar::make_gbnf_matcher(rules_.gbnf_answer, index);
    if (rules_.call) call_.emplace(rules_.call, index);
    history_.push_back({.phase = rules_.starts_in_reasoning ? Phase::Reasoning : first_answer_phase()});
  }

  bool fill_mask(std::span<std::uint32_t> mask) override {
    const Choices choices = next_choices();
    if (choices.free && choices.listed.empty()) return false;
    if (choices.matcher != nullptr) {
      choices.matcher->fill_mask(mask);
    } else {
      std::ranges::fill(mask, choices.free ? ~0U : 0U);
    }
    for (const TokenId token : choices.listed) {
      const auto index = static_cast<std::size_t>(token);
      if (index / 32 >= mask.size()) continue;
      const std::uint32_t bit = 1U << (index % 32);
      mask[index / 32] = choices.free ? mask[index / 32] & ~bit : mask[index / 32] | bit;
    }
    return true;
  }

  bool accept(TokenId token) override {
    const Choices choices = next_choices();
    const bool listed = std::ranges::count(choices.listed, token) > 0;
    const bool matched = !listed && choices.matcher != nullptr && choices.matcher->accept(token);
    if (listed == choices.free && !matched) return false;
    const Phase phase = phase_after(token);
    grammar::TokenMatcher* moved = matched ? choices.matcher : nullptr;
    if (phase == Phase::Call && !matched) {
      moved = &*call_;
      call_->restart();
    }
    history_.push_back({.phase = phase, .token = token, .moved = moved});
    return true;
  }

  void undo(int count) override {
    for (; count > 0 && history_.size() > 1; --count, history_.pop_back()) {
      if (grammar::TokenMatcher* moved = history_.back().moved) moved->undo();
    }
  }

 private:
  enum class Phase : std::uint8_t { Reasoning, Gap, Prose, Choice, Answer, Call, AfterCall, BeforeCall, Ended };

  struct Step {
    Phase phase = Phase::Reasoning;  // that it leads to
    TokenId token = -1;
    grammar::TokenMatcher* moved = nullptr;  // by the token
  };

  // If free, anything but the listed tokens; otherwise only those, and what the matcher takes.
  struct Choices {
    bool free = false;
    std::vector<TokenId> listed;
    grammar::TokenMatcher* matcher = nullptr;
  };

  [[nodiscard]] Phase first_answer_phase() const {
    if (rules_.call_required) return Phase::BeforeCall;
    return answer_ ? Phase::Choice : Phase::Prose;
  }

  [[nodiscard]] Choices reasoning_choices() const {
    // The line break that the template puts before the tag is part of the budget.
    const int left = rules_.thinking_budget ? *rules_.thinking_budget - static_cast<int>(history_.size() - 1) : 2;
    if (left <= 1) {
      const bool line_ended = tokenizer_.token_bytes(history_.back().token).ends_with('\n');
      return {.listed = {left == 1 && !line_ended ? line_break_ : *markup_.think_close}};
    }
    Choices choices{.free = true};
    if (first_answer_phase() != Phase::Prose) choices.listed = rules_.stop_tokens;
    // A call in the reasoning would escape its grammar.
    if (markup_.call_open && (rules_.calls_banned || rules_.call)) choices.listed.push_back(*markup_.call_open);
    return choices;
  }

  Choices next_choices() {
    Choices choices;
    switch (history_.back().phase) {
      case Phase::Reasoning:
        return reasoning_choices();
      case Phase::Gap:
        return {.listed = {blank_line_}};
      case Phase::Prose:
        if (rules_.calls_banned && markup_.call_open) choices.listed.push_back(*markup_.call_open);
        choices.free = true;
        return choices;
      case Phase::Choice:
      case Phase::Answer:
        if (answer_->may_end()) choices.listed = rules_.stop_tokens;
        if (rules_.call && history_.back().phase == Phase::Choice) choices.listed.push_back(*markup_.call_open);
        choices.matcher = answer_.get();
        return choices;
      case Phase::Call:
        return {.matcher = &*call_};
      case Phase::AfterCall:
        choices.listed = rules_.stop_tokens;
        if (rules_.several_calls) choices.listed.push_back(line_break_);
        return choices;
      case Phase::BeforeCall:
        return {.listed = {*markup_.call_open}};
      case Phase::Ended:
        break;
    }
    return {.listed = rules_.stop_tokens};
  }

  // A matcher that takes the token has taken it already.
  Phase phase_after(TokenId token) {
    const Phase phase = history_.back().phase;
    if (phase == Phase::Call) return call_->may_end() ? Phase::AfterCall : phase;
    // Under ignore_eos, free text goes on after a stop token.
    if (std::ranges::count(rules_.stop_tokens, token) > 0) {
      return phase == Phase::Reasoning || phase == Phase::Prose ? phase : Phase::Ended;
    }
    if (token == markup_.call_open && rules_.call) return Phase::Call;
    if (phase == Phase::Reasoning && token == markup_.think_close) {
      return first_answer_phase() == Phase::Prose ? Phase::Prose : Phase::Gap;
    }
    if (phase == Phase::Gap) return first_answer_phase();
    if (phase == Phase::Choice) return Phase::Answer;
    return phase == Phase::AfterCall ? Phase::BeforeCall : phase;
  }

  Tokenizer tokenizer_;
  Markup markup_;
  ReplyRules rules_;
  TokenId line_break_;
  TokenId blank_line_;
  std::unique_ptr<grammar::TokenMatcher> answer_;
  std::optional<grammar::Matcher> call_;
  std::vector<Step> history_;
};

}  // namespace

std::shared_ptr<Constraint> ConstraintMaker::make(ReplyRules rules) const {
  if (!rules.starts_in_reasoning || !find_markup(tokenizer_).think_close) {
    rules.starts_in_reasoning = false;
    rules.thinking_budget.reset();
  }
  if (!rules.thinking_budget && !rules.holds_answer() && !rules.call && !rules.calls_banned) return nullptr;
  if (rules.call && !find_markup(tokenizer_).call_open) {
    throw std::invalid_argument("this model has no <tool_call> token, so its calls cannot be forced or strict");
  }
  const bool has_grammar = rules.holds_answer() || rules.call;
  if (has_grammar) std::call_once(indexed_, [&] { index_ = std::make_shared<const grammar::TokenIndex>(tokenizer_); });
  return std::make_shared<ReplyConstraint>(tokenizer_, has_grammar ? index_ : nullptr, std::move(rules));
}

}  // namespace outrider
