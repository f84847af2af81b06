#pragma once

#include <span>
#include <vector>

#include "text/token.h"

namespace outrider {

// The parts of the vocabulary that a drafter may score. Most of a draft step's time goes to its LM head, so it reads
// only as many of the head's first rows as the text needs. The rows hold the highest few ids, where the added tokens
// are, and then all others from id 0. A shortlist is a number of first rows, and the last one is the whole vocabulary.
//
// In Qwen's vocabulary the first shortlist serves English and code, the second Chinese, and the third every other
// language. Nothing depends on that order but the speed: the choice follows the ids that a text really uses.
class Shortlists {
 public:
  // The first shortlist has about `shortest` tokens, or all if that would leave none out.
  Shortlists(int token_count, int shortest);

  [[nodiscard]] int count() const { return static_cast<int>(sizes_.size()); }
  [[nodiscard]] int size(int shortlist) const { return sizes_[shortlist]; }
  [[nodiscard]] TokenId token_at(int row) const {
    return row < highest_ ? sizes_.back() - highest_ + row : row - highest_;
  }
  // The first shortlist that holds the token. A padding id, which is never drawn, counts as held by all.
  [[nodiscard]] int first_with(TokenId token) const;
  // The shortlist to draft from after this text, whose last `written` tokens are the reply so far.
  [[nodiscard]] int choose(std::span<const TokenId> text, int written) const;

 private:
  std::vector<int> sizes_;
  int highest_ = 0;  // the number of ids from the vocabulary's end that come first
};

}  // namespace outrider
