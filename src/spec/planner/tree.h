#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "spec/planner/chain.h"

namespace outrider::spec {

inline constexpr int kCandidates = 1 + kRunnersUp;  // at one position

// A draft tree in depth-first order: a draft's parent is the latest one before it that is one less deep.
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

// A draft's survival is the probability that it and all its ancestors are accepted. Drafts below these are dropped.
struct MinSurvival {
  float best = 0;
  float runner_up = 0;
};

// The likeliest paths through a chain's candidates. They are sorted by survival, so any first few form a tree.
class BestPaths {
 public:
  struct Node {
    float survival;
    int depth;
    std::uint32_t choices;  // two bits for each position up to its own: 0 is the best token, and then the runners-up
  };
  // Each candidate's chance at a position, given the path before it. It is empty if nothing may follow that path.
  using Chances = std::span<const float>;

  void clear(int capacity) {
    size_ = 0;
    capacity_ = capacity;
  }
  // Positions must come in order. `after_runner_up` applies to the paths that have left the chain of best tokens.
  void add_position(int depth, Chances after_best, Chances after_runner_up, const MinSurvival& least);

  [[nodiscard]] std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  // The survival that a new node must beat, or -1 while there is room.
  [[nodiscard]] float cutoff() const { return size_ > 0 && size_ == capacity_ ? nodes_[size_ - 1].survival : -1; }
  // The survival of the likeliest parent for a node at this depth, or -1 if there is none.
  [[nodiscard]] float best_parent(int depth) const;
  // The expected tokens of the nodes that are worth a row, less the cost of their rows.
  [[nodiscard]] float net_gain(float row_cost) const;
  // Gives the first `count` nodes as a tree. Likelier children come first, so the usual path's KV cache need not move.
  [[nodiscard]] Tree lay_out(const Chain& chain, int count) const;

 private:
  void add_children(Node parent, Chances chances, const MinSurvival& least);

  int size_ = 0;
  int capacity_ = kMaxDepth;
  std::array<Node, kMaxDepth> nodes_{};
};

}  // namespace outrider::spec
