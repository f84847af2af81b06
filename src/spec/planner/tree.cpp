#include "spec/planner/tree.h"

#include <algorithm>

namespace outrider::spec {
namespace {

constexpr int kChoiceBits = 2;
static_assert(kCandidates == 1 << kChoiceBits && kMaxDepth * kChoiceBits < 32);

constexpr BestPaths::Node kRoot{.survival = 1, .depth = -1, .choices = 0};

bool follows(const BestPaths::Node& child, const BestPaths::Node& parent) {
  return child.depth == parent.depth + 1 && (child.choices & ((1U << kChoiceBits * child.depth) - 1)) == parent.choices;
}

}  // namespace

// A child is no likelier than its parent and goes after its equals, so the last node, which is evicted, is a leaf.
void BestPaths::add_children(Node parent, Chances chances, const MinSurvival& least) {
  const int depth = parent.depth + 1;
  for (std::uint32_t choice = 0; choice < chances.size(); ++choice) {
    const Node child{parent.survival * chances[choice], depth, parent.choices | choice << kChoiceBits * depth};
    // The first draft is kept however unlikely it is, since a request may ask for a draft in every round.
    const float floor = choice > 0 ? least.runner_up : (depth > 0 ? least.best : 0);
    if (child.survival < floor || child.survival <= cutoff()) continue;
    size_ = std::min(size_ + 1, capacity_);
    int place = size_ - 1;
    for (; place > 0 && nodes_[place - 1].survival < child.survival; --place) nodes_[place] = nodes_[place - 1];
    nodes_[place] = child;
  }
}

void BestPaths::add_position(int depth, Chances after_best, Chances after_runner_up, const MinSurvival& least) {
  if (depth == 0) {
    if (capacity_ > 0) add_children(kRoot, after_best, least);
    return;
  }
  for (int i = depth - 1; i < size_; ++i) {
    if (nodes_[i].depth == depth - 1)
      add_children(nodes_[i], nodes_[i].choices == 0 ? after_best : after_runner_up, least);
  }
}

float BestPaths::best_parent(int depth) const {
  if (depth == 0) return 1;
  for (int i = depth - 1; i < size_; ++i) {
    if (nodes_[i].depth == depth - 1) return nodes_[i].survival;
  }
  return -1;
}

float BestPaths::net_gain(float row_cost) const {
  float sum = 0;
  for (int i = 0; i < size_ && nodes_[i].survival > row_cost; ++i) sum += nodes_[i].survival - row_cost;
  return sum;
}

Tree BestPaths::lay_out(const Chain& chain, int count) const {
  Tree tree;
  std::array<int, kMaxDepth> path;  // indices into nodes_
  int depth = 0;
  for (int next = 0; tree.size < count; ++next) {
    if (next == count) {
      next = path[--depth];
    } else if (follows(nodes_[next], depth > 0 ? nodes_[path[depth - 1]] : kRoot)) {
      const std::uint32_t choice = nodes_[next].choices >> kChoiceBits * depth;
      tree.push({choice == 0 ? chain.tokens[depth] : chain.runners_up[depth][choice - 1].token, depth});
      path[depth++] = next;
    }
  }
  return tree;
}

}  // namespace outrider::spec
