// What the kernels of sparse attention share. They run in this order:
//   indexer_inputs.cu  RMSNorm and RoPE; fills the KV cache and the indexer's part of its pages
//   indexer_scores.cu  scores every block, for rows with more blocks than the budget
//   indexer_choice.cu  finds those rows' best blocks
//   sparse.cu          attends
// Scores and choices are exact functions of a row's inputs, so only the last step's splits decide bits.
#pragma once

#include "ops/cuda/attention/attention.cuh"
#include "ops/sparse_attention.h"

namespace outrider::ops::cuda {

// A scoring warp takes this many blocks at once, and a row of scores is a multiple of it.
inline constexpr int kScoreRun = 32;

struct SparseArguments : AttentionArguments {
  SparseAttention sparse;  // `op` is its attention
  half* index_queries;     // [rows, indexer heads, head size]
  std::int32_t* chosen;    // [rows, budget]
  Word* masks;             // in prefill, [rows, masked_end / 32]: a bit for each position that a choosing row may see
  int masked_end;          // rows below this position attend by masks; 0 in a tree step
  half* split_results;     // in a tree step, [rows, heads, kSparseSplits, head_size], each divided by its total

  // The scores are made for some rows at a time: all of a tree step, or part of one prompt.
  int first_row;
  int row_count;
  float* scores;  // [row_count, score_stride]
  int score_stride;
  int group_rows;  // share each reading of the block keys; a multiple of 8

  [[nodiscard]] OUTRIDER_DEVICE bool is_tree() const { return masked_end == 0; }
  [[nodiscard]] OUTRIDER_DEVICE int index_column() const {
    return query_columns() + 2 * op.shape.kv_heads * op.shape.head_size;
  }
  // These two hide those of AttentionArguments, whose rows have no indexer.
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
  [[nodiscard]] OUTRIDER_DEVICE const float* projected(int row) const {
    return op.projected + row * (index_column() + sparse.indexer.shape.columns());
  }
  [[nodiscard]] OUTRIDER_DEVICE const float* gate(int row, int head) const {
    return projected(row) + (2 * head + 1) * op.shape.head_size;
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  [[nodiscard]] OUTRIDER_DEVICE std::byte* indexer_page(const BoundSequence& sequence, int index) const {
    return step->counts.cache + sequence.pages[index / kPageTokens] * op.page_bytes + sparse.indexer.page_offset;
  }
};

// Lane i gets the path to row i of the sequence's tree, with a bit for each row on it. Whole warps call this.
OUTRIDER_DEVICE Word tree_paths(const StepData& step, const BoundSequence& sequence) {
  const int own = min(lane_index(), sequence.row_count - 1);
  int above = max(0, int{step.rows[sequence.first_row + own].earlier[0]});
  Word path = 1U << own;
#pragma unroll
  for (int length = 1; length < kMaxTreeRows; length *= 2) {
    path |= __shfl_sync(kAllLanes, path, above);
    above = __shfl_sync(kAllLanes, above, above);
  }
  return path;
}

// Where the positions on one row's path are in the KV cache.
struct RowPath {
  int start;
  Word rows;  // 0 in prefill, where indices are positions

  // Whole warps call this.
  static OUTRIDER_DEVICE RowPath of(const SparseArguments& a, const BoundSequence& sequence, int row) {
    return {sequence.start,
            a.is_tree() ? __shfl_sync(kAllLanes, tree_paths(*a.step, sequence), row - sequence.first_row) : 0};
  }

  [[nodiscard]] OUTRIDER_DEVICE int index(int position) const {
    if (position < start || rows == 0) return position;
    Word deeper = rows;
    for (int depth = start; depth < position; ++depth) deeper &= deeper - 1;
    return start + __ffs(static_cast<int>(deeper)) - 1;
  }
};

void prepare_sparse(Context& context, const SparseArguments& arguments);
// In prefill `blocks` is the most that any of the rows has.
void score_blocks(Context& context, SparseArguments arguments, int blocks);
void choose_blocks(Context& context, const SparseArguments& arguments);

}  // namespace outrider::ops::cuda
