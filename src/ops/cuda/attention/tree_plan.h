// Cuts a tree step's attention into tasks for pipeline.cuh. A task is one split of the keys for one group of rows, and
// every split of every row is in exactly one task. The plan changes no bit, and serves all layers of the step.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/step.h"
#include "ops/sum_order.h"

namespace outrider::ops::cuda {

struct StepData;

inline constexpr int kTreeSplits = kLeadingSplits + kTreeRuns.period / kTreeRuns.pages;
inline constexpr int kPrefillSplits = kPrefillRuns.period / kPrefillRuns.pages;

// The pages of a split that starts at page `first`, up to page `last`.
constexpr int pages_in_runs(PageRuns runs, int first, int last) {
  const int span = std::max(0, last + 1 - first);
  return span / runs.period * runs.pages + std::min(span % runs.period, runs.pages);
}

constexpr int page_of_runs(PageRuns runs, int first, unsigned nth) {
  return first + static_cast<int>(nth % runs.pages + nth / runs.pages * runs.period);
}

constexpr int tree_split_pages(int split, int last_page) {
  const int last = split < kLeadingSplits ? std::min(last_page, tree_split_start(split + 1) - 1) : last_page;
  return pages_in_runs(kTreeRuns, tree_split_start(split), last);
}

// The splits of a row whose position is in `page`.
constexpr int tree_splits(int page) {
  int split = 0;
  for (int step = kTreeSplits / 2; step > 0; step /= 2) split += tree_split_start(split + step) <= page ? step : 0;
  return split + 1;
}

// Rows that see a split's keys alike. Either each continues the one before, or the split ends before their trees.
struct alignas(16) RowGroup {
  const std::int32_t* pages;
  std::int32_t start;           // the step itself writes the keys from this position on
  std::int32_t first_position;  // of the first row; the causal mask takes the others to follow it
  std::int32_t last_page;
  std::int16_t row_count;
  bool moved;   // some of the path's keys are not cached at their positions
  bool shared;  // other groups read the same pages
  std::array<std::int16_t, kMaxTreeRows> rows;
  std::array<std::uint8_t, kMaxTreeRows> path;  // position start + d has its key at index start + path[d]
};

struct SplitTask {
  std::uint16_t group;
  std::uint16_t split;
};

struct TreePlan {
  std::int32_t group_count;
  std::int32_t task_count;
  std::array<RowGroup, 2 * kMaxStepRows> groups;
  alignas(16) std::array<SplitTask, kMaxStepRows * kTreeSplits> tasks;  // the longest first
};

// Fills data.plan from the step's sequences and rows.
void plan_tree_attention(StepData& data);

}  // namespace outrider::ops::cuda
