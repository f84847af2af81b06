#include "model/draft/shortlist.h"

#include <algorithm>

namespace outrider {
namespace {

// Every device stores a matrix in groups of rows that divide this, so such a number of first rows is a matrix too.
constexpr int kRowMultiple = 64;
constexpr int kMaxHighest = 512;
// A prompt may only name the reply's language, so a reply's first tokens are drafted from the whole vocabulary.
constexpr int kOpeningTokens = 8;
// A shortlist must hold all of this many latest tokens. A text can thus leave a shortlist only once in such a stretch,
// which is about the rate of misses at which the longer list pays for itself.
constexpr int kRecentTokens = 48;

int round_down(int rows) { return std::max(1, rows / kRowMultiple) * kRowMultiple; }

}  // namespace

Shortlists::Shortlists(int token_count, int shortest) {
  for (const int size : {shortest, shortest + shortest / 2}) {
    if (std::max(size, round_down(size)) < token_count) sizes_.push_back(round_down(size));
  }
  if (!sizes_.empty()) highest_ = std::min(kMaxHighest, sizes_[0] / 16);
  sizes_.push_back(token_count);
}

int Shortlists::first_with(TokenId token) const {
  const int row = token + highest_;
  if (row >= sizes_.back()) return 0;
  return static_cast<int>(std::ranges::upper_bound(sizes_, row) - sizes_.begin());
}

int Shortlists::choose(std::span<const TokenId> text, int written) const {
  if (count() == 1 || written < kOpeningTokens) return count() - 1;
  TokenId farthest = 0;
  for (const TokenId token : text.last(std::min<std::size_t>(text.size(), kRecentTokens))) {
    if (token + highest_ < sizes_.back()) farthest = std::max(farthest, token);
  }
  return first_with(farthest);
}

}  // namespace outrider
