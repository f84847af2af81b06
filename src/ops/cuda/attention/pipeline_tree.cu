// A tree step's attention on Hopper: the blocks of pipeline.cuh take the tasks of tree_plan.h, and a second kernel
// merges each query's splits.
#include <algorithm>

#include "ops/cuda/attention/attention_inputs.cuh"
#include "ops/cuda/attention/pipeline.cuh"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace pipeline {

// In a step of few rows each task applies RMSNorm and RoPE itself, which saves the latency of a launch. The tasks that
// attend to the step's own keys and values also cache them. Warp w takes heads w and w + 4, and the path's depth w.
struct ProjectedInputs {
  static constexpr bool kCached = false;
  static constexpr int kRows = 4;
  using Turns = std::array<std::array<float2, kWarp>, kRows>;  // these follow Control in shared memory
  using Packed = std::array<Word, kHeadSize / kWarp / 2>;

  int position = -1;          // of this warp's key, if the task reaches it
  std::array<Packed, 2> own;  // that key and its value

  static bool suits(const Attention& op, int rows) {
    return rows <= kRows && op.query_norm != nullptr && op.shape.rotary_size == 2 * kWarp &&
           !op.shape.rotate_neighbours;
  }

  OUTRIDER_DEVICE static Turns& turns(const Arguments& a) { return at<Turns>(dynamic_shared() + shared_bytes(a)); }

  OUTRIDER_DEVICE static Packed pack(const HeadPart& x) {
    return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
  }

  OUTRIDER_DEVICE static Packed prepare(const Arguments& a, HeadPart x, const HeadPart& norm, int row) {
    normalise_head(x, norm, kHeadSize, a.attention.op.epsilon);
    rotate(x[0], x[1], turns(a)[row][lane_index()]);
    return pack(x);
  }

  // piece(p) gives the address of the dimensions from 8p on.
  OUTRIDER_DEVICE static void scatter(const Packed& x, auto&& piece) {
    const int lane = lane_not_hoisted();
#pragma unroll
    for (int i = 0; i < kHeadSize / kWarp; ++i) {
      at<std::uint16_t>(piece(4 * i + lane / 8) + lane % 8 * 2) = static_cast<std::uint16_t>(x[i / 2] >> i % 2 * 16);
    }
  }

  OUTRIDER_DEVICE void begin(const Arguments& a, int warp) {
    const StepData& step = *a.attention.step;
    if (warp < step.counts.rows)
      turns(a)[warp][lane_index()] = rope_turn(a.attention.op, step.rows[warp], lane_index());
  }

  OUTRIDER_DEVICE void request(const Arguments& /*a*/, const Task& /*task*/, int /*warp*/) {}

  OUTRIDER_DEVICE void finish(const Arguments& a, const Task& task, int warp) {
    const AttentionArguments& attention = a.attention;
    const RowGroup& group = task.group;
    const int kv_heads = attention.op.shape.kv_heads;
    const int stride = attention.op.shape.gated ? 2 * kHeadSize : kHeadSize;
    const HeadPart query_norm = load_head(attention.op.query_norm);
    const HeadPart key_norm = load_head(attention.op.key_norm);
    position = group.start + warp;
    constexpr PageRuns kRuns = kTreeRuns;
    const int last_page = page_of_runs(kRuns, task.first_page, task.pages - 1);
    if (position >= group.first_position + group.row_count || position / kPageTokens > last_page) position = -1;
    const int index = group.start + group.path[warp];
    const int key_row = group.rows[0] - group.path[group.first_position - group.start] + group.path[warp];
    std::byte* cached = position < 0 ? nullptr : attention.cached(group.pages[index / kPageTokens], task.kv_head);
    meet(1, kGroupThreads);  // the turns are there, and the last task's queries are no longer read
    pdl_wait();

    std::array<std::array<HeadPart, 2>, kRows> queries{};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= group.row_count) break;
      const float* from = attention.projected(group.rows[row]) + task.kv_head * a.ratio * stride;
#pragma unroll
      for (int i = 0; i < 2; ++i) queries[row][i] = load_head(from + min(warp + 4 * i, a.ratio - 1) * stride);
    }
    if (position >= 0) {
      const float* from = attention.projected(key_row) + attention.query_columns() + task.kv_head * kHeadSize;
      const HeadPart value = load_head(from + kv_heads * kHeadSize);
      own = {prepare(a, load_head(from), key_norm, key_row), pack(value)};
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        std::byte* to = cached + part * kv_heads * kSlotBytes + index % kPageTokens * kHeadSize * sizeof(half);
        scatter(own[part], [&](int piece) { return to + 16 * piece; });
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= group.row_count) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = row * a.ratio + min(warp + 4 * i, a.ratio - 1);
        scatter(prepare(a, queries[row][i], query_norm, group.rows[row]),
                [&](int piece) { return dynamic_shared() + query_offset(query, piece); });
      }
    }
  }

  OUTRIDER_DEVICE bool place_path(const Arguments& /*a*/, const Task& /*task*/, int page, std::byte* slot, int part,
                                  int /*warp*/) {
    if (position >= 0 && position / kPageTokens == page) {
      scatter(own[part], [&](int piece) { return slot + token_offset(position % kPageTokens, piece); });
    }
    return true;
  }
};

template <int Groups, class RowInputs>
struct TreeSchedule {
  using Inputs = RowInputs;
  static constexpr bool kTree = true;
  static constexpr int kGroups = Groups;
  static constexpr PageRuns kRuns = kTreeRuns;
  static constexpr int kSplits = kTreeSplits;
  static constexpr int kHeldSteps = Groups == 1 ? 0 : 8;
  static constexpr bool kOverlaps = false;
  static constexpr bool kTakesTurns = false;

  int round = 0;

  // The blocks take the tasks forwards and backwards in turn, which evens out their lengths.
  OUTRIDER_DEVICE void find_next(const Arguments& a, Task& task) {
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
    task.first_query = 0;
    task.end_query = task.group.row_count * a.ratio;
    task.first_masked_key = task.group.first_position + 1;
  }
};

constexpr int kMergeThreads = 128;

// A warp merges 32 dimensions of one query. Lanes 4j to 4j + 3 add up the splits j, j + 8 and so on.
__global__ void __maxnreg__(48) tree_merge_kernel(const __grid_constant__ Arguments a) {
  constexpr int kBatch = kWarp / 8;
  const AttentionArguments& attention = a.attention;
  const bool has_room = gridDim.z <= 4;
  if (has_room) pdl_trigger();
  touch_arguments(a);
  const int row = static_cast<int>(blockIdx.z);
  const int head = static_cast<int>(blockIdx.y);
  const int lane = lane_index();
  const int query = row * attention.op.shape.heads + head;
  const int first_dimension = block_index() * kMergeThreads + thread_index() - lane;
  const int dimension = first_dimension + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
  const int splits =
      row < attention.step->counts.rows ? tree_splits(attention.step->rows[row].position / kPageTokens) : 0;
  pdl_wait();
  pdl_trigger();  // by now every SM has room for the next kernel
  if (splits == 0) return;

  const float gate = attention.op.shape.gated ? attention.gate(row, head)[dimension] : INFINITY;
  float largest = kNoScore;
  float total = 0;
  std::array<float, 8> sums{};
#pragma unroll 1
  for (int first = 0; first < splits; first += kWarp) {
    const float2 weight = first + lane < splits ? a.weights[query * kTreeSplits + first + lane] : float2{kNoScore, 0};
    std::array<Fragment, kBatch> values{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + 8 * i + lane / 4;
      if (split < splits)
        at<uint4>(&values[i]) = at<uint4>(a.split_values(query * kTreeSplits + split) + first_dimension + lane % 4 * 8);
    }
    const float highest = fmaxf(largest, key_value(__reduce_max_sync(kAllLanes, ordered_key(weight.x))));
    const float shrink = fast_exp2(largest - highest);
    const float share = fast_exp2(weight.x - highest) * weight.y;
    largest = highest;
    total = fmaf(total, shrink, share);
#pragma unroll
    for (float& sum : sums) sum *= shrink;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = __shfl_sync(kAllLanes, share, 8 * i + lane / 4);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float2 pair = __half22float2(as_halves(values[i][n]));
        sums[2 * n] = fmaf(factor, pair.x, sums[2 * n]);
        sums[2 * n + 1] = fmaf(factor, pair.y, sums[2 * n + 1]);
      }
    }
  }
  total = lane_sum(total);
  // Each exchange halves what a lane keeps, until it has the whole sum of `dimension`.
#pragma unroll
  for (int kept = 4; kept > 0; kept /= 2) {
    const bool upper = (lane & 4 * kept) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float given = upper ? sums[i] : sums[kept + i];
      sums[i] = (upper ? sums[kept + i] : sums[i]) + __shfl_xor_sync(kAllLanes, given, 4 * kept);
    }
  }
  operand_row(attention.op.out, row)[head * kHeadSize + dimension] =
      to_half(total > 0 ? __fdividef(sums[0], total) * sigmoid(gate) : 0);
}

}  // namespace pipeline

void attend_tree_pipelined(Context& context, const AttentionArguments& attention) {
  using namespace pipeline;
  const int rows = context.size.rows;
  Arguments a = arguments_for(context, attention, kTreeSplits);
  const int queries = std::min(rows, kMaxTreeRows) * a.ratio;
  const int groups = ceil_div(queries, kGroupQueries);
  a.query_bytes = groups == 1 ? ceil_div(queries, 8) * kEightQueriesBytes : 2 * kGroupQueries / 8 * kEightQueriesBytes;
  const bool prepares = ProjectedInputs::suits(attention.op, rows);
  const int turns_bytes = prepares ? sizeof(ProjectedInputs::Turns) : 0;
  const int room = context.card.shared_bytes - turns_bytes;
  a.slots = std::min(kMaxSlots, (room - shared_bytes(a)) / kSlotBytes);
  if (!prepares) prepare_attention(context, attention);
  const auto prepared = groups == 1 ? split_kernel<TreeSchedule<1, PreparedInputs<true>>>
                                    : split_kernel<TreeSchedule<2, PreparedInputs<true>>>;
  context.launch(prepares ? split_kernel<TreeSchedule<1, ProjectedInputs>> : prepared,
                 {dim3(context.card.sm_count), (1 + groups) * kGroupThreads, shared_bytes(a) + turns_bytes}, a);
  context.launch(tree_merge_kernel,
                 {dim3(kHeadSize / kMergeThreads, attention.op.shape.heads, rows), kMergeThreads, 0, Footprint::Slight},
                 a);
}

}  // namespace outrider::ops::cuda
