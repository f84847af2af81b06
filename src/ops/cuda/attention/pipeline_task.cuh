// The arguments of the kernels in pipeline.cuh and pipeline_merge.cuh, and what a block keeps in shared memory.
#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/cuda/attention/pipeline_instructions.cuh"
#include "ops/cuda/attention/tree_plan.h"

namespace outrider::ops::cuda::pipeline {

inline constexpr int kMaxSlots = 5;
inline constexpr int kQueuedTasks = 4;
inline constexpr float kNoScore = -1e30F;

struct Arguments {
  CUtensorMap map;
  AttentionArguments attention;
  half* values;     // [split][query][256], each divided by its denominator, in the order of prefill_column()
  float2* weights;  // [query][split]: the softmax's reference score (base 2) and its denominator
  int queries;      // the rows of the launch times the heads
  int ratio;        // query heads for each KV head
  int query_bytes;  // shared memory has the queries, the slots and Control
  int slots;
  int items;      // in prefill, the tasks that may exist
  Word* tickets;  // counts those that have been taken

  OUTRIDER_DEVICE half* split_values(int split, int query) const {
    return values + static_cast<std::size_t>(split * queries + query) * kHeadSize;
  }
};

// Fills in what does not depend on the launch's shape.
inline Arguments arguments_for(Context& context, const AttentionArguments& attention, int splits) {
  const AttentionShape& shape = attention.op.shape;
  const int queries = context.size.rows * shape.heads;
  const std::size_t results = static_cast<std::size_t>(queries) * splits;
  return {.map = cache_map(),
          .attention = attention,
          .values = context.scratch<half>(Scratch::SplitValues, results * kHeadSize),
          .weights = context.scratch<float2>(Scratch::SplitWeights, results),
          .queries = queries,
          .ratio = shape.heads / shape.kv_heads};
}

// Query q of a group is head q % ratio of its row q / ratio.
struct Task {
  RowGroup group;  // prefill has no use for `rows` and `path`
  int pages;       // 0 ends the block's work
  int first_page;
  int split;
  int kv_head;
  int first_row;    // in prefill
  int first_query;  // that of the first warpgroup; -kGroupQueries if the second has the task alone
  int end_query;
  int first_masked_key;
};

// Gives the index of a task's query among all of the step's.
template <bool Tree>
OUTRIDER_DEVICE int index_of(const Arguments& a, const Task& task, int query) {
  const int row = Tree ? task.group.rows[query / a.ratio] : task.first_row + query / a.ratio;
  return row * a.attention.op.shape.heads + task.kv_head * a.ratio + query % a.ratio;
}

// The first arrays are mbarriers, for each slot or for each queued task.
struct Control {
  std::array<std::uint64_t, kMaxSlots> loaded;
  std::array<std::uint64_t, kMaxSlots> used;
  std::array<std::uint64_t, kQueuedTasks> found;
  std::array<std::uint64_t, kQueuedTasks> done;
  std::array<std::uint64_t, kQueuedTasks> told;  // the first block of a pair has sent its item
  std::array<int, kQueuedTasks> items;
  std::array<Task, kQueuedTasks> tasks;
};

constexpr int shared_bytes(const Arguments& a) {
  return a.query_bytes + a.slots * kSlotBytes + static_cast<int>(sizeof(Control));
}

// A place in a ring, and the parity of the times that it has gone round.
struct Cursor {
  int index = 0;
  Word parity = 0;

  OUTRIDER_DEVICE Cursor advance(int size) {
    const Cursor before = *this;
    if (++index == size) *this = {0, parity ^ 1};
    return before;
  }
};

}  // namespace outrider::ops::cuda::pipeline
