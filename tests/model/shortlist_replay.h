#pragma once

#include <span>

#include "model/model.h"

namespace outrider {

inline Shortlists default_shortlists(int token_count) {
  const ModelOptions options;
  return {token_count, static_cast<int>(options.shortlist_share * static_cast<float>(token_count))};
}

// Plays replies past the drafters' choice of shortlist, a token at a time.
struct ShortlistReplay {
  // The first `prompt_size` tokens of the text are its prompt.
  void add(const Shortlists& shortlists, std::span<const TokenId> text, int prompt_size = 0) {
    for (int known = prompt_size; known < std::ssize(text); ++known) {
      const int shortlist = shortlists.choose(text.first(known), known - prompt_size);
      ++tokens;
      missed += shortlists.first_with(text[known]) > shortlist ? 1 : 0;
      heads_read += static_cast<double>(shortlists.size(shortlist)) / shortlists.size(shortlists.count() - 1);
    }
  }
  [[nodiscard]] double missed_share() const { return static_cast<double>(missed) / tokens; }
  [[nodiscard]] double head_share() const { return heads_read / tokens; }

  int tokens = 0;
  int missed = 0;
  double heads_read = 0;
};

}  // namespace outrider
