#include "spec/planner/tree.h"

#include <algorithm>

namespace outrider::spec {
namespace {

constexpr int kChoiceBits = 2;
static_assert(kCandidates == 1 << kChoiceBits && kMaxDepth * kChoiceBits < 32);

constexpr Ranking::Node kRoot{.survival = 1, .depth = -1, .choices = 0};

bool follows(const Ranking::Node& child, const Ranking::Node& parent) {
  return child.depth == parent.depth + 1 && (child.choices & ((1U << kChoiceBits * child.depth) - 1)) == parent.choices;
}

}  // namespace

// A child is no likelier than its parent and goes after its equals, so the last node, which makes room, is a leaf.
void Ranking::add_children(Node parent, Chances chances, const Floors& floors) {
  const int depth = parent.depth + 1;
  for (std::uint32_t choice = 0; choice < chances.size(); ++choice) {
    const Node child{parent.survival * chances[choice], depth, parent.choices | choice << kChoiceBits * depth};
    // The first draft stays however unlikely, for a request that insists on one.
    const float floor = choice > 0 ? floors.runner_up : (depth > 0 ? floors.best : 0);
    if (child.survival < floor || child.survival <= bar()) continue;
    size_ = std::min(size_ + 1, capacity_);
    int place = size_ - 1;
    for (; place > 0 && nodes_[place - 1].survival < child.survival; --place) nodes_[place] = nodes_[place - 1];
    nodes_[place] = child;
  }
}

void Ranking::add_position(int depth, Chances after_best, Chances astray, const Floors& floors) {
  if (depth == 0) {
    if (capacity_ > 0) add_children(kRoot, after_best, floors);
    return;
  }
  for (int i = depth - 1; i < size_; ++i) {
    if (nodes_[i].depth == depth - 1) add_children(nodes_[i], nodes_[i].choices == 0 ? after_best : astray, floors);
  }
}

float Ranking::reach(int depth) const {
  if (depth == 0) return 1;
  for (int i = depth - 1; i < size_; ++i) {
    if (nodes_[i].depth == depth - 1) return nodes_[i].survival;
  }
  return -1;
}

float Ranking::surplus(float price) const {
  float sum = 0;
  for (int i = 0; i < size_ && nodes_[i].survival > price; ++i) sum += nodes_[i].survival - price;
  return sum;
}

Tree Ranking::lay_out(const Chain& chain, int count) const {
  Tree tree;
  std::array<int, kMaxDepth> path;  // of nodes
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
