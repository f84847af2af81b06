// A tree step's attention on Hopper: the blocks of pipeline.cuh take the tasks of tree_plan.h, and a second kernel
// merges each query's splits.
#include <algorithm>

#include "ops/cuda/attention/pipeline.cuh"
#include "ops/cuda/attention/pipeline_inputs.cuh"
#include "ops/cuda/attention/pipeline_merge.cuh"

namespace outrider::ops::cuda {
namespace pipeline {

struct TreeSplits {
  static constexpr bool kTree = true;
  static constexpr PageRuns kRuns = kTreeRuns;
  static constexpr int kSplits = kTreeSplits;

  static constexpr int splits_at(int position) { return tree_splits(position / kPageTokens); }
};

template <int Groups, class RowInputs>
struct TreeSchedule : TreeSplits {
  using Inputs = RowInputs;
  static constexpr int kGroups = Groups;
  static constexpr bool kPaired = false;

  int round = 0;
  int small_tasks = 0;

  // The blocks take the tasks forwards and backwards in turn, which evens out their lengths.
  OUTRIDER_DEVICE void find_next(const Arguments& a, Control& control, Cursor place) {
    Task& task = control.tasks[place.index];
    const TreePlan& plan = a.attention.step->plan;
    const int blocks = static_cast<int>(gridDim.x);
    const int item = round * blocks + (round % 2 == 0 ? block_index() : blocks - 1 - block_index());
    const int kv_heads = a.attention.op.shape.kv_heads;
    ++round;
    const SplitTask found = plan.tasks[min(item / kv_heads, kMaxStepRows * kTreeSplits - 1)];
    if (item / kv_heads >= plan.task_count) {
      if (lane_index() == 0) task.pages = 0;
      return;
    }
    if (lane_index() < static_cast<int>(sizeof(RowGroup) / sizeof(Word))) {
      reinterpret_cast<Word*>(&task.group)[lane_index()] =
          reinterpret_cast<const Word*>(&plan.groups[found.group])[lane_index()];
    }
    __syncwarp();
    if (lane_index() != 0) return;
    task.pages = tree_split_pages(found.split, task.group.last_page);
    task.first_page = tree_split_start(found.split);
    task.split = found.split;
    task.kv_head = item % kv_heads;
    task.end_query = task.group.row_count * a.ratio;
    task.first_query = task.end_query > kGroupQueries ? 0 : -kGroupQueries * (small_tasks++ % Groups);
    task.first_masked_key = task.group.first_position + 1;
  }
};

template <class Schedule>
__global__ void __maxnreg__(kLaunchRegisters<Schedule>) tree_kernel(const __grid_constant__ Arguments a) {
  run_block<Schedule>(a);
}

template <int Groups, class Inputs>
void launch_tree(Context& context, Arguments a) {
  a.query_bytes = Groups * kGroupQueries * kRowBytes;
  a.slots = Groups == 1 ? 4 : kMaxSlots;
  if (Inputs::kCached) prepare_attention(context, a.attention);
  const int bytes = shared_bytes(a) + static_cast<int>(sizeof(ProjectedInputs::Turns));
  context.launch(tree_kernel<TreeSchedule<Groups, Inputs>>,
                 {dim3(context.card.sm_count), (1 + Groups) * kGroupThreads, bytes}, a);
}

}  // namespace pipeline

void attend_tree_pipelined(Context& context, const AttentionArguments& attention) {
  using namespace pipeline;
  const int rows = context.size.rows;
  const Arguments a = arguments_for(context, attention, kTreeSplits);
  if (ProjectedInputs::suits(attention.op, rows)) {
    launch_tree<1, ProjectedInputs>(context, a);
  } else if (std::min(rows, kMaxTreeRows) * a.ratio <= kGroupQueries) {
    launch_tree<1, PreparedInputs<true>>(context, a);
  } else {
    launch_tree<2, PreparedInputs<true>>(context, a);
  }
  if (rows <= 8) return launch_merge<TreeSplits, 1, 32>(context, a);
  if (rows <= 128) return launch_merge<TreeSplits, 2, 32>(context, a);
  launch_merge<TreeSplits, 4, 8>(context, a);
}

}  // namespace outrider::ops::cuda
