#include "model/draft/shortlist.h"

#include <algorithm>
#include <numeric>

namespace outrider {
namespace {

constexpr int kMaxLearned = 4096;
constexpr int kMaxHighest = 256;

int whole_tiles(int rows) { return std::max(1, rows / Shortlist::kTileRows) * Shortlist::kTileRows; }

}  // namespace

Shortlist::Shortlist(int token_count, int wanted_size) : slots_(token_count, -1) {
  const int wanted = std::max(4 * kTileRows, whole_tiles(wanted_size));
  const bool complete = std::max(wanted, wanted_size) >= token_count;
  const int size = complete ? token_count : wanted;
  const int highest = complete ? 0 : std::min(kMaxHighest, whole_tiles(size / 64));
  first_learned_ = complete ? size : size - std::min(kMaxLearned, whole_tiles(size / 4));

  // The learned slots begin with the lowest ids that found no fixed one.
  tokens_.resize(size);
  const auto learned = tokens_.begin() + first_learned_;
  std::iota(tokens_.begin(), learned - highest, 0);
  std::iota(learned - highest, learned, token_count - highest);
  std::iota(learned, tokens_.end(), first_learned_ - highest);
  for (int slot = 0; slot < size; ++slot) slots_[tokens_[slot]] = slot;
  for (int slot = first_learned_; slot < size; ++slot) places_.push_back(by_age_.insert(by_age_.begin(), slot));
}

std::vector<int> Shortlist::note(std::span<const TokenId> seen) {
  std::vector<int> changed;
  for (const TokenId token : seen) {
    if (token < 0 || token >= std::ssize(slots_)) continue;
    if (slots_[token] < 0) {
      const int oldest = by_age_.front();
      slots_[tokens_[oldest]] = -1;
      slots_[token] = oldest;
      tokens_[oldest] = token;
      changed.push_back(oldest);
    }
    const int learned = slots_[token] - first_learned_;
    if (learned >= 0) by_age_.splice(by_age_.end(), by_age_, places_[learned]);
  }
  std::ranges::sort(changed);
  changed.erase(std::ranges::unique(changed).begin(), changed.end());
  return changed;
}

}  // namespace outrider
