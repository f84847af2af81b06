#pragma once

#include <list>
#include <span>
#include <vector>

#include "text/token.h"

namespace outrider {

// Which token each row of the draft head stands for. Most slots are fixed: the lowest ids, since BPE numbers tokens by
// frequency, and the highest few, where added tokens are. The last slots follow the text.
class Shortlist {
 public:
  static constexpr int kTileRows = 16;  // the fixed and the learned slots each come in whole tiles

  // With a size that leaves nothing out, slot t holds token t for good.
  Shortlist(int token_count, int wanted_size);

  [[nodiscard]] const std::vector<TokenId>& tokens() const { return tokens_; }
  [[nodiscard]] int first_learned() const { return first_learned_; }
  [[nodiscard]] bool is_complete() const { return tokens_.size() == slots_.size(); }

  // Admits the tokens in place of those seen longest ago, and gives the slots that changed, in order.
  // Ids outside the vocabulary are passed over.
  std::vector<int> note(std::span<const TokenId> seen);

 private:
  std::vector<TokenId> tokens_;  // by slot
  std::vector<int> slots_;       // by token; -1 for none
  int first_learned_ = 0;
  std::list<int> by_age_;                         // the learned slots, oldest first
  std::vector<std::list<int>::iterator> places_;  // of each learned slot in by_age_
};

}  // namespace outrider
