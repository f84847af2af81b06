// Scores the blocks for some neighbouring rows of a sequence. A warp loads a run of 32 block keys straight into the A
// operands of two MMAs, and goes through the rows eight at a time, with their queries as B. Each head has MMAs of its
// own, so a lane adds up a score's heads by itself, in order.
//
// Lane 4g + t has keys 4g to 4g + 3, and dimensions 8t to 8t + 7 of every 32, of keys and queries alike.
// In a tree step one more run holds the tree's rows, of which some end a block of their own branch.
#include <algorithm>

#include "ops/cuda/attention/sparse.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMmaRows = 8;
constexpr int kLaneKeys = 4;

// The padding puts two rows' loads in different banks.
constexpr int query_row_bytes(const IndexerShape& shape) { return 2 * shape.heads * shape.head_size + 64; }

struct Group {
  const BoundSequence* sequence = nullptr;
  int first_row = 0;
  int rows = 0;
  int blocks = 0;  // that all rows find in their places in the pages
  int runs = 0;    // 0 if no row chooses
};

OUTRIDER_DEVICE Group find_group(const SparseArguments& a) {
  const StepData& step = *a.step;
  const int index = static_cast<int>(blockIdx.y);
  Group group;
  if (a.is_tree()) {
    const int shares = kMaxTreeRows / a.group_rows;
    if (index / shares >= step.counts.sequences) return group;
    const BoundSequence& sequence = step.sequences[index / shares];
    const int skipped = index % shares * a.group_rows;
    if (skipped >= sequence.row_count || sequence.start + sequence.row_count <= a.sparse.first_choosing()) return group;
    group = {&sequence, sequence.first_row + skipped, min(a.group_rows, sequence.row_count - skipped),
             a.sparse.full_blocks(sequence.start - 1)};
  } else {
    group.first_row = a.first_row + index * a.group_rows;
    group.rows = min(a.group_rows, a.row_count - index * a.group_rows);
    const RowData& last = step.rows[group.first_row + group.rows - 1];
    group.sequence = &step.sequences[last.sequence];
    group.blocks = a.sparse.full_blocks(last.position);
  }
  group.runs = ceil_div(group.blocks, kScoreRun) + (a.is_tree() ? 1 : 0);
  return group;
}

template <int Size>
using KeyRun = std::array<std::array<Fragment, Size / 16>, 2>;

template <int Size>
OUTRIDER_DEVICE void load_run(const SparseArguments& a, const Group& group, int run, KeyRun<Size>& keys) {
  const IndexerPage page = a.sparse.page();
  const BoundSequence& sequence = *group.sequence;
  const bool of_tree = run * kScoreRun >= group.blocks;
  std::array<const std::byte*, kLaneKeys> from;
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    const int own = lane_index() / 4 * kLaneKeys + i;
    const int index = of_tree ? sequence.start + min(own, sequence.row_count - 1)
                              : a.sparse.block_start(min(run * kScoreRun + own + 1, group.blocks)) - 1;
    from[i] = a.indexer_page(sequence, index) + (of_tree ? page.recent_key(index) : page.block_key(index));
  }
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
#pragma unroll
    for (int d = 0; d < Size / 32; ++d) {
      const uint4 piece = __ldcg(reinterpret_cast<const uint4*>(from[i]) + 4 * d + lane_index() % 4);
      keys[i / 2][2 * d][i % 2] = piece.x;
      keys[i / 2][2 * d][2 + i % 2] = piece.y;
      keys[i / 2][2 * d + 1][i % 2] = piece.z;
      keys[i / 2][2 * d + 1][2 + i % 2] = piece.w;
    }
  }
}

OUTRIDER_DEVICE void stage_queries(const SparseArguments& a, const Group& group) {
  const IndexerShape& shape = a.sparse.indexer.shape;
  const int width = shape.heads * shape.head_size;
  for (int row = warp_index(); row < group.rows; row += kWarps) {
    for (int column = 8 * lane_index(); column < width; column += 8 * kWarp) {
      cp_async(dynamic_shared() + row * query_row_bytes(shape) + 2 * column,
               a.index_queries + (group.first_row + row) * width + column);
    }
  }
  cp_async_commit();
}

// Gives the scores of the lane's keys for rows 2t and 2t + 1 of the eight from `first` on.
template <int Size>
OUTRIDER_DEVICE std::array<Sums, 2> score_rows(const IndexerShape& shape, const Group& group, int first,
                                               const KeyRun<Size>& keys) {
  const int row = min(first + lane_index() / 4, group.rows - 1);
  const std::byte* queries = dynamic_shared() + row * query_row_bytes(shape) + lane_index() % 4 * 16;
  std::array<Sums, 2> scores{};
#pragma unroll 2
  for (int head = 0; head < shape.heads; ++head) {
    std::array<Sums, 2> dots{};
#pragma unroll
    for (int d = 0; d < Size / 32; ++d) {
      const uint4 query = at<uint4>(queries + 2 * head * Size + 64 * d);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) mma(dots[tile], keys[tile][2 * d], query.x, query.y);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) mma(dots[tile], keys[tile][2 * d + 1], query.z, query.w);
    }
#pragma unroll
    for (int i = 0; i < 2 * kLaneKeys; ++i) scores[i % 2][i / 2] += fmaxf(dots[i / 4][i % 4], 0);
  }
  return scores;
}

// Whole warps call this. `row` may be past the group's end.
OUTRIDER_DEVICE void store_scores(const SparseArguments& a, const Group& group, int run, int row, const Sums& scores) {
  float* to = a.scores + static_cast<std::size_t>(group.first_row + row - a.first_row) * a.score_stride;
  const int own = lane_index() / 4 * kLaneKeys;
  if (const int block = run * kScoreRun + own; run * kScoreRun < group.blocks) {
    if (row >= group.rows) return;
    if (block + kLaneKeys <= group.blocks) {
      at<float4>(to + block) = to_float4(scores);
      return;
    }
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      if (block + i < group.blocks) to[block + i] = scores[i];
    }
    return;
  }
  const BoundSequence& sequence = *group.sequence;
  const Word path = __shfl_sync(kAllLanes, tree_paths(*a.step, sequence), group.first_row + row - sequence.first_row);
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    // A row's depth is the number of its ancestors.
    const int position = sequence.start + __popc(path & ((1U << (own + i)) - 1));
    if (row < group.rows && (path >> (own + i) & 1) != 0 && a.sparse.ends_block(position)) {
      to[a.sparse.full_blocks(position) - 1] = scores[i];
    }
  }
}

template <int Size>
__global__ void __launch_bounds__(kWarps* kWarp) score_kernel(const __grid_constant__ SparseArguments a) {
  pdl_trigger();
  touch_arguments(a);
  const Group group = find_group(a);
  if (block_index() * kWarps >= group.runs) {
    if (blockIdx.x == 0 && blockIdx.y == 0) pdl_wait();  // so that this kernel ends after the one before
    return;
  }
  int run = block_index() * kWarps + warp_index();
  KeyRun<Size> keys;
  const bool is_old = a.is_tree() && run < group.runs - 1;
  if (is_old) load_run<Size>(a, group, run, keys);
  pdl_wait();
  stage_queries(a, group);
  if (!is_old && run < group.runs) load_run<Size>(a, group, run, keys);
  cp_async_wait<0>();
  __syncthreads();
  while (run < group.runs) {
    for (int first = 0; first < group.rows; first += kMmaRows) {
      const std::array<Sums, 2> scores = score_rows<Size>(a.sparse.indexer.shape, group, first, keys);
#pragma unroll
      for (int i = 0; i < 2; ++i) store_scores(a, group, run, first + lane_index() % 4 * 2 + i, scores[i]);
    }
    run += static_cast<int>(gridDim.x) * kWarps;
    if (run < group.runs) load_run<Size>(a, group, run, keys);
  }
}

}  // namespace

void score_blocks(Context& context, SparseArguments arguments, int blocks) {
  constexpr int kQueryBytes = 40 << 10;  // unless eight rows need more
  const IndexerShape& shape = arguments.sparse.indexer.shape;
  const int fitting = kQueryBytes / query_row_bytes(shape) / kMmaRows * kMmaRows;
  arguments.group_rows = std::clamp(fitting, kMmaRows, context.is_prefill() ? 32 : kMaxTreeRows);
  const int groups = context.is_prefill() ? ceil_div(arguments.row_count, arguments.group_rows)
                                          : context.size.sequences * (kMaxTreeRows / arguments.group_rows);
  // A tree step's graph serves every context, so one long sequence among short ones must still get some SMs.
  const int sms = context.card.sm_count;
  const int wanted =
      context.is_prefill() ? ceil_div(8 * sms, groups) : std::max(std::min(4 * sms / groups, 2 * sms), 8);
  const int width = std::min(wanted, ceil_div(blocks + kScoreRun, kWarps * kScoreRun));
  const int shared_bytes = std::min(arguments.group_rows, context.size.rows) * query_row_bytes(shape);
  const auto larger = shape.head_size == 128 ? score_kernel<128> : score_kernel<256>;
  const auto smaller = shape.head_size == 32 ? score_kernel<32> : score_kernel<64>;
  context.launch(shape.head_size > 64 ? larger : smaller,
                 {dim3(width, groups), kWarps * kWarp, shared_bytes, Footprint::Slight}, arguments);
}

}  // namespace outrider::ops::cuda
