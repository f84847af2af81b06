#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "spec/planner/chain.h"

namespace outrider::spec {

inline constexpr int kCandidates = 1 + kRunnersUp;  // at one position

// Drafts in depth-first order: each follows the latest one that is one less deep.
struct Tree {
  struct Draft {
    TokenId token = 0;
    int depth = 0;  // 0 follows the text itself
  };

  int size = 0;
  std::array<Draft, kMaxDepth> all{};

  [[nodiscard]] std::span<const Draft> drafts() const { return std::span(all).first(size); }
  void push(const Draft& draft) { all[size++] = draft; }
};

// Survivals below these are not worth keeping.
struct Floors {
  float best = 0;
  float runner_up = 0;
};

// The likeliest paths through a chain's candidates, best first, so that any first few of them are a tree.
class Ranking {
 public:
  struct Node {
    float survival;
    int depth;
    std::uint32_t choices;  // two bits for each position up to its own: 0 is the best token, and then the runners-up
  };
  // Of each candidate at a position, given the path before it. Empty if the position cannot follow that path.
  using Chances = std::span<const float>;

  void clear(int capacity) {
    size_ = 0;
    capacity_ = capacity;
  }
  // Positions come in order. A path is astray once it has taken a runner-up.
  void add_position(int depth, Chances after_best, Chances astray, const Floors& floors);

  [[nodiscard]] std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  // The survival that a further node must beat.
  [[nodiscard]] float bar() const { return size_ > 0 && size_ == capacity_ ? nodes_[size_ - 1].survival : -1; }
  // The survival of the likeliest node just before this depth, or -1.
  [[nodiscard]] float reach(int depth) const;
  [[nodiscard]] float surplus(float price) const;
  // The first `count` nodes. Likelier children come first, so the path most often accepted is already in place.
  [[nodiscard]] Tree lay_out(const Chain& chain, int count) const;

 private:
  void add_children(Node parent, Chances chances, const Floors& floors);

  int size_ = 0;
  int capacity_ = kMaxDepth;
  std::array<Node, kMaxDepth> nodes_{};
};

}  // namespace outrider::spec
