// Sparse attention, with the main loop of attention_task.cuh. A block gathers the keys that one row chose for one KV
// head, and that head's queries are the rows of its MMAs. A tree step splits the list, and a second kernel merges.
//
// Gathering is bound by L2, since no two rows share a load. So early in a prompt, where a row leaves few keys out,
// neighbouring rows go through all keys together, and each masks those that it did not choose.
#include <algorithm>
#include <stdexcept>

#include "ops/cuda/attention/prefill.cuh"
#include "ops/cuda/attention/sparse.cuh"
#include "ops/cuda/attention/sparse.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kGatherWarps = 4;

// Its keys count within the row's list, and so does last_position.
struct GatherTask : Task {
  const SparseAttention* op;
  const std::int32_t* chosen;
  int position;
  RowPath row_path;
  int first_tile;
  int tile_stride;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels take a task by its own type.
  [[nodiscard]] OUTRIDER_DEVICE int first_key(int nth) const { return (first_tile + nth * tile_stride) * kKeys; }
  [[nodiscard]] static OUTRIDER_DEVICE bool is_old(int /*nth*/) { return false; }
};

OUTRIDER_DEVICE KeyPlace locate(const GatherTask& task, int nth) {
  if (task.first_key(nth) > task.last_position) return {};
  const int key = min(task.first_key(nth) + lane_index(), task.last_position);
  const int index = task.row_path.index(task.op->seen_key(task.position, task.chosen, key));
  return {task.pages[index / kPageTokens], index & (kPageTokens - 1)};
}

OUTRIDER_DEVICE void prefetch_page(const AttentionArguments& /*a*/, const GatherTask& /*task*/, int /*index*/) {}

template <int Size>
OUTRIDER_DEVICE void store_split(const SparseArguments& a, const Softmax<Size, kGatherWarps>& softmax, int q, int split,
                                 float total) {
  const int t = lane_index() % 4;
  if (t == 0 && softmax.first_dimension == 0) a.split_weights[split] = {softmax.largest[q], total};
  half* to = a.split_results + static_cast<std::size_t>(split) * Size + softmax.first_dimension + 2 * t;
  const float factor = 1 / total;
#pragma unroll
  for (int n = 0; n < Size / kGatherWarps / 8; ++n) {
    at<Word>(to + 8 * n) = pack_halves(softmax.values[n][2 * q] * factor, softmax.values[n][2 * q + 1] * factor);
  }
}

template <int Size>
OUTRIDER_DEVICE void store_gathered(const SparseArguments& a, const Softmax<Size, kGatherWarps>& softmax, int q,
                                    int row, int head, float total) {
  constexpr int kTiles = Size / kGatherWarps / 8;
  const int first = softmax.first_dimension + lane_index() % 4 * 2;
  std::array<float2, kTiles> gates;
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    gates[n] = a.op.shape.gated ? at<float2>(a.gate(row, head) + first + 8 * n) : float2{INFINITY, INFINITY};
  }
  const float factor = 1 / total;
#pragma unroll
  for (int n = 0; n < kTiles; ++n) {
    at<Word>(operand_row(a.op.out, row) + head * Size + prefill_column(first + 8 * n)) =
        pack_halves(softmax.values[n][2 * q] * (factor * sigmoid(gates[n].x)),
                    softmax.values[n][2 * q + 1] * (factor * sigmoid(gates[n].y)));
  }
}

// A limit of 192 registers leaves room on the SM for the two kernels that follow.
template <int Size>
__global__ void __maxnreg__(192) gather_kernel(const __grid_constant__ SparseArguments a) {
  pdl_trigger();
  touch_arguments(a);
  const int row = a.first_row + block_index();
  const int split = static_cast<int>(blockIdx.z);
  const int position = a.step->rows[row].position;
  const int keys = a.sparse.seen_keys(position);
  if (row >= a.step->counts.rows || position < a.masked_end || split * kKeys >= keys) {
    if (blockIdx.x == 0 && blockIdx.y == 0 && split == 0) pdl_wait();  // so that this kernel ends after the one before
    return;
  }
  const BoundSequence& sequence = a.step->sequences[a.step->rows[row].sequence];
  const GatherTask task{{.pages = sequence.pages,
                         .kv_head = static_cast<int>(blockIdx.y),
                         .first_row = row,
                         .end_query = a.op.shape.heads / a.op.shape.kv_heads,
                         .last_position = keys - 1},
                        &a.sparse,
                        a.chosen + row * a.sparse.indexer.shape.budget,
                        position,
                        RowPath::of(a, sequence, row),
                        split,
                        static_cast<int>(gridDim.z)};
  if (position >= a.sparse.first_choosing()) pdl_wait();
  const auto keys_at = [&](int /*position*/) { return int2{0, keys - 1}; };
  run_task<Size, kGatherWarps>(a, task, keys_at, [&](const auto& softmax, int q, int /*row*/, int head, float total) {
    if (!a.is_tree()) return store_gathered<Size>(a, softmax, q, row, head, total);
    store_split<Size>(a, softmax, q, (row * a.op.shape.heads + head) * kSparseSplits + split, total);
  });
}

// Merges one query's splits in order, with a thread for each two dimensions.
__global__ void __maxnreg__(48) merge_sparse_kernel(const __grid_constant__ SparseArguments a) {
  static_assert(kSparseSplits <= kWarp);
  if (gridDim.x <= 4) pdl_trigger();  // the SMs have room for the next kernel
  touch_arguments(a);
  const int row = block_index();
  const int head = static_cast<int>(blockIdx.y);
  const int size = a.op.shape.head_size;
  const int column = 2 * thread_index();
  const bool real = row < a.step->counts.rows;
  const int splits = min(kSparseSplits, ceil_div(a.sparse.seen_keys(a.step->rows[row].position), kKeys));
  const std::size_t first = static_cast<std::size_t>(row * a.op.shape.heads + head) * kSparseSplits;
  pdl_wait();
  pdl_trigger();
  if (!real) return;
  const float2 weight = lane_index() < splits ? a.split_weights[first + lane_index()] : float2{kNoScore, 0};
  const float2 gate = a.op.shape.gated ? at<float2>(a.gate(row, head) + column) : float2{INFINITY, INFINITY};
  const half* from = a.split_results + first * size + column;
  std::array<Word, kSparseSplits> results;
#pragma unroll
  for (int i = 0; i < kSparseSplits; ++i) results[i] = i < splits ? at<Word>(from + i * size) : 0;
  const float mass = exp2f(weight.x - lane_max(weight.x)) * weight.y;
  const float total = lane_sum(mass);
  const float share = total > 0 ? mass / total : 0;
  float2 sum{};
#pragma unroll
  for (int i = 0; i < kSparseSplits; ++i) {
    const float own = __shfl_sync(kAllLanes, share, i);
    const float2 result = __half22float2(as_halves(results[i]));
    sum = {fmaf(own, result.x, sum.x), fmaf(own, result.y, sum.y)};
  }
  at<Word>(operand_row(a.op.out, row) + head * size + column) =
      pack_halves(sum.x * sigmoid(gate.x), sum.y * sigmoid(gate.y));
}

constexpr int masked_rows(const SparseArguments& a, const BoundSequence& sequence) {
  return std::max(0, std::min(a.masked_end - sequence.start, int{sequence.row_count}));
}

template <int Size>
__global__ void __launch_bounds__(kMaxWarps* kWarp) masked_kernel(const __grid_constant__ SparseArguments a) {
  const Task task = prefill_task(a, [&](const BoundSequence& sequence) { return masked_rows(a, sequence); });
  const int first_choosing_row = task.first_row + a.sparse.first_choosing() - task.first_position;
  pdl_wait();
  pdl_trigger();
  const auto visible_keys = [&](int row, int first_key) {
    return row < first_choosing_row ? kAllLanes : a.masks[(row * a.masked_end + first_key) / kKeys];
  };
  run_task<Size, 1>(a, task, causal(a), store_output<Size>(a), visible_keys);
}

template <int Size>
void launch_attention(Context& context, SparseArguments a) {
  constexpr int kSharedBytes = kStages * 2 * kKeys * Size * sizeof(half);
  const AttentionShape& shape = a.op.shape;
  const int rows = context.size.rows;
  if (!context.is_prefill()) {
    const bool few = rows * shape.kv_heads * kSparseSplits <= context.card.sm_count;
    context.launch(gather_kernel<Size>,
                   {dim3(rows, shape.kv_heads, kSparseSplits), kGatherWarps * kWarp, kSharedBytes,
                    few ? Footprint::Half : Footprint::Any},
                   a);
    return context.launch(merge_sparse_kernel, {dim3(rows, shape.heads), Size / 2, 0, Footprint::Slight}, a);
  }
  int blocks = 0;
  a.first_row = rows;
  for (const BoundSequence& sequence : context.host_step->sequences) {
    const int masked = masked_rows(a, sequence);
    blocks += prefill_blocks(shape, masked);
    if (masked < sequence.row_count) a.first_row = std::min(a.first_row, sequence.first_row + masked);
  }
  if (blocks > 0) context.launch(masked_kernel<Size>, {dim3(blocks), kMaxWarps * kWarp, kSharedBytes}, a);
  if (a.first_row == rows) return;
  context.launch(gather_kernel<Size>, {dim3(rows - a.first_row, shape.kv_heads), kGatherWarps * kWarp, kSharedBytes},
                 a);
}

// A prompt's rows take turns at the scratch for scores, so that its size does not grow with the chunk.
void choose_in_prefill(Context& context, SparseArguments a, std::size_t room) {
  for (const BoundSequence& sequence : context.host_step->sequences) {
    const int blocks = a.sparse.full_blocks(sequence.start + sequence.row_count - 1);
    a.score_stride = round_up(blocks, kScoreRun);
    for (int done = std::max(0, a.sparse.first_choosing() - sequence.start); done < sequence.row_count;
         done += a.row_count) {
      a.first_row = sequence.first_row + done;
      a.row_count = static_cast<int>(std::min<std::size_t>(sequence.row_count - done, room / a.score_stride));
      score_blocks(context, a, blocks);
      choose_blocks(context, a);
    }
  }
}

// The scratch depends on the number of rows and not on their positions, so start-up can measure it.
void choose(Context& context, SparseArguments& a) {
  constexpr std::size_t kScoredPrefillRows = 256;  // at the longest context
  const Indexer& indexer = a.sparse.indexer;
  const std::size_t rows = context.size.rows;
  const int most_blocks = a.sparse.full_blocks(indexer.max_context - 1);
  if (most_blocks <= indexer.shape.budget) return;
  a.chosen = indexer.chosen != nullptr
                 ? indexer.chosen
                 : context.scratch<std::int32_t>(Scratch::ChosenBlocks, rows * indexer.shape.budget);
  a.masks = context.scratch<Word>(Scratch::KeyMasks, rows * a.masked_end / kKeys);
  a.score_stride = round_up(most_blocks, kScoreRun);
  const std::size_t room = (context.is_prefill() ? std::min(rows, kScoredPrefillRows) : rows) * a.score_stride;
  a.scores = context.scratch<float>(Scratch::BlockScores, room);
  if (context.is_prefill()) return choose_in_prefill(context, a, room);
  a.row_count = context.size.rows;
  score_blocks(context, a, most_blocks);
  choose_blocks(context, a);
}

}  // namespace

void attend_sparse(Context& context, const SparseAttention& op) {
  static_assert(kKeys == kWarp);
  const AttentionShape& shape = op.attention.shape;
  const IndexerShape& indexer = op.indexer.shape;
  if (shape.heads > 16 * shape.kv_heads) {
    throw std::invalid_argument("the GPU supports at most 16 query heads for each key-value head");
  }
  SparseArguments a{{.step = context.step,
                     .op = op.attention,
                     .head_bytes = head_page_bytes(shape.head_size, op.attention.cache_type)},
                    op};
  a.masked_end = context.is_prefill() ? masked_positions(indexer.budget * indexer.block_tokens) : 0;
  if (op.attention.cache_only) return prepare_sparse(context, a);
  const std::size_t rows = context.size.rows;
  a.queries = context.scratch<half>(Scratch::Queries, rows * shape.heads * shape.head_size);
  a.index_queries = context.scratch<half>(Scratch::IndexQueries, rows * indexer.heads * indexer.head_size);
  if (!context.is_prefill()) {
    const std::size_t splits = rows * shape.heads * kSparseSplits;
    a.split_results = context.scratch<half>(Scratch::SparseSplits, splits * shape.head_size);
    a.split_weights = context.scratch<float2>(Scratch::SplitWeights, splits);
  }
  prepare_sparse(context, a);
  choose(context, a);
  if (shape.head_size == 64) return launch_attention<64>(context, a);
  if (shape.head_size == 128) return launch_attention<128>(context, a);
  launch_attention<256>(context, a);
}

}  // namespace outrider::ops::cuda
