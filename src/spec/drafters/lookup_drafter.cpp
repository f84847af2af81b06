// N-gram lookup: it proposes what followed the longest earlier match of the text's end.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "spec/drafters/drafter.h"

namespace outrider::spec {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongestMatch = 64;
constexpr int kMatchesTried = 8;  // of each order
// The lengths of the indexed n-grams. The long one finds what many recent short matches would hide.
constexpr std::array kOrders{5, kShortestMatch};

// The text's last `length` tokens also occur just before this earlier place.
struct Match {
  int place = 0;
  int length = 0;
};

// This first guess, which the planner calibrates, is 50% for a lone match of four tokens. Others vote by their lengths.
float confidence(int longest, int agreeing, int dissenting) {
  const float strength = static_cast<float>(longest * agreeing) / static_cast<float>(4 * (longest + dissenting));
  const float odds = strength * std::sqrt(strength);
  return odds / (1 + odds);
}

// Drafts what followed the first match. Each other match votes until its own continuation differs.
void follow(std::span<const TokenId> tokens, std::vector<Match>& matches, int limit, Chain& chain) {
  const auto next = [&](const Match& match) {
    const std::size_t place = match.place + chain.size;
    return place < tokens.size() ? tokens[place] : chain.tokens[place - tokens.size()];
  };
  const auto length = [&](const Match& match) { return std::min(match.length + chain.size, kLongestMatch); };
  while (chain.size < limit) {
    const TokenId token = next(matches[0]);
    int agreeing = 0;
    int dissenting = 0;
    for (const Match& match : matches) (next(match) == token ? agreeing : dissenting) += length(match);
    if (dissenting > 0) std::erase_if(matches, [&](const Match& match) { return next(match) != token; });
    chain.push(token, confidence(length(matches[0]), agreeing, dissenting));
  }
}

// A hash table from n-grams to the places that follow them, latest first, in linked lists that place 0 ends.
class Index final : public Drafter::State {
 public:
  void add_new(std::span<const TokenId> tokens) {
    if (tokens.size() > latest_[0].size()) {
      for (auto& latest : latest_) latest.assign(std::bit_ceil(tokens.size() + 1024), 0);
      indexed_ = 0;
    }
    for (std::size_t order = 0; order < kOrders.size(); ++order) {
      earlier_[order].resize(tokens.size());
      for (int place = std::max(indexed_, kOrders[order]); place < std::ssize(tokens); ++place) {
        earlier_[order][place] = std::exchange(latest(order, tokens.first(place)), place);
      }
    }
    indexed_ = static_cast<int>(tokens.size());
  }

  // The longest match comes first. Ties go to the passage that was being copied, and then to the latest.
  std::vector<Match>& find(std::span<const TokenId> tokens) {
    const int size = static_cast<int>(tokens.size());
    matches_.clear();
    const auto consider = [&](int place) {
      if (std::ranges::find(matches_, place, &Match::place) != matches_.end()) return;
      const int reach = std::min(place, kLongestMatch);
      int length = 0;
      while (length < reach && tokens[place - 1 - length] == tokens[size - 1 - length]) ++length;
      if (length < kShortestMatch) return;
      matches_.push_back({place, length});
      if (length > matches_[0].length) std::swap(matches_.front(), matches_.back());
    };
    const auto longest = [&] { return matches_.empty() ? 0 : matches_[0].length; };
    if (distance_ > 0) consider(size - distance_);
    for (std::size_t order = 0; order < kOrders.size(); ++order) {
      if (size < kOrders[order] || longest() == kLongestMatch) continue;
      int place = latest(order, tokens);
      for (int i = 0; i < kMatchesTried && place > 0; ++i, place = earlier_[order][place]) consider(place);
    }
    if (longest() >= kOrders[0]) distance_ = size - matches_[0].place;
    return matches_;
  }

 private:
  int& latest(std::size_t order, std::span<const TokenId> before) {
    std::uint64_t hash = 0;
    for (const TokenId token : before.last(kOrders[order])) hash = (hash + token + 1) * 0x9e3779b97f4a7c15ULL;
    return latest_[order][(hash >> 32) & (latest_[order].size() - 1)];
  }

  std::array<std::vector<int>, kOrders.size()> latest_;
  std::array<std::vector<int>, kOrders.size()> earlier_;
  std::vector<Match> matches_;
  int indexed_ = 0;
  int distance_ = 0;  // from the text's end back to the last long match
};

class LookupDrafter final : public Drafter {
 public:
  [[nodiscard]] Traits traits() const override { return {"lookup", "lookup", DrafterKind::ModelFree}; }

  int extend(std::span<const Job> jobs) override {
    for (const Job& job : jobs) {
      auto& index = static_cast<Index&>(*job.state);
      index.add_new(job.text->tokens);
      std::vector<Match>& matches = index.find(job.text->tokens);
      if (!matches.empty()) follow(job.text->tokens, matches, job.limit, *job.chain);
    }
    return 0;
  }

  std::unique_ptr<State> open(const Text& text) override {
    auto index = std::make_unique<Index>();
    index->add_new(text.tokens);
    return index;
  }
};

}  // namespace

std::unique_ptr<Drafter> load_lookup_drafter(Model* /*model*/, ops::Device* /*device*/) {
  return std::make_unique<LookupDrafter>();
}

}  // namespace outrider::spec
