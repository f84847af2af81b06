#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/request.h"
#include "text/tokenizer.h"

namespace outrider {
namespace grammar {
struct ContextFreeGrammar;
struct Grammar;
class TokenIndex;
}  // namespace grammar

// What a reply must keep to. Its reasoning is free, but for its length.
struct ReplyRules {
  bool starts_in_reasoning = false;
  std::optional<int> thinking_budget;
  std::shared_ptr<const grammar::Grammar> answer;                  // if set, the answer is this or calls
  std::shared_ptr<const grammar::ContextFreeGrammar> gbnf_answer;  // in place of `answer`
  std::shared_ptr<const grammar::Grammar> call;                    // if set, what follows each <tool_call>
  bool calls_banned = false;
  bool call_required = false;
  bool several_calls = true;
  std::vector<TokenId> stop_tokens;

  [[nodiscard]] bool holds_answer() const { return answer || gbnf_answer; }
};

// Makes the constraints for one vocabulary. Any thread may call it.
class ConstraintMaker {
 public:
  explicit ConstraintMaker(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // Null if the rules rule nothing out.
  [[nodiscard]] std::shared_ptr<Constraint> make(ReplyRules rules) const;

 private:
  Tokenizer tokenizer_;
  // The index is made for the first grammar, since it sorts the vocabulary.
  mutable std::once_flag indexed_;
  mutable std::shared_ptr<const grammar::TokenIndex> index_;
};

}  // namespace outrider
