#include "ops/cuda/runtime/step_data.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "ops/device.h"

namespace outrider::ops::cuda {
namespace {

void link_tree(const BoundStep& step, const BoundSequence& sequence, RowData* rows) {
  rows[0].earlier = {-1, -2, -3};
  for (int i = 1; i < sequence.row_count; ++i) {
    const int parent = step.rows[sequence.first_row + i].parent;
    rows[i].position = rows[parent].position + 1;
    rows[i].earlier = {static_cast<std::int8_t>(parent), rows[parent].earlier[0], rows[parent].earlier[1]};
  }
}

// Calls visit(first, end) for each run of rows that continue one another.
template <typename Visit>
void for_each_run(const RowData* rows, int count, Visit visit) {
  for (int first = 0, end = 1; first < count; first = end++) {
    while (end < count && end - first < kChainRows && rows[end].earlier[0] == end - 1) ++end;
    visit(first, end);
  }
}

void add_chains(int index, StepData& data) {
  const BoundSequence& sequence = data.sequences[index];
  const RowData* rows = &data.rows[sequence.first_row];
  const auto add = [&](int first, int end, int first_page, int splits) -> Chain& {
    Chain& chain = data.chains[data.counts.chains++];
    chain = {.first_row = static_cast<std::int16_t>(sequence.first_row + first),
             .row_count = static_cast<std::int16_t>(end - first),
             .sequence = index,
             .first_split = data.counts.splits,
             .first_page = first_page};
    data.counts.splits += splits;
    return chain;
  };

  // The branches of a tree read the earlier pages together, where that saves readings. A step has room for as many
  // chains as rows.
  const int root_page = sequence.start / kPageTokens;
  const int last_page = (sequence.start + sequence.row_count - 1) / kPageTokens;
  const int groups = (sequence.row_count + kChainRows - 1) / kChainRows;
  int runs = 0;
  for_each_run(rows, sequence.row_count, [&](int /*first*/, int /*end*/) { ++runs; });
  const bool together = runs > groups && runs + groups <= sequence.row_count;
  const int shared = together ? std::min(root_page, kAttentionSplits - 1 - (last_page - root_page)) : 0;
  const int first_shared = last_page < kAttentionSplits ? 0 : last_page + 1;
  for (int first = 0; shared > 0 && first < sequence.row_count; first += kChainRows) {
    add(first, std::min(first + kChainRows, sequence.row_count), first_shared, shared);
  }
  for_each_run(rows, sequence.row_count, [&](int first, int end) {
    const int splits = std::min(kAttentionSplits, rows[end - 1].position / kPageTokens + 1);
    Chain& chain = add(first, end, shared > 0 ? root_page : 0, splits - shared);
    for (auto row = static_cast<std::int8_t>(end - 1); row >= 0; row = rows[row].earlier[0]) {
      chain.path[rows[row].position - sequence.start] = row;
    }
  });
}

}  // namespace

StepSize describe_step(const BoundStep& step, StepData& data) {
  const bool tree = step.kind == StepKind::Tree;
  const int rows = static_cast<int>(step.rows.size());
  const int sequences = static_cast<int>(step.sequences.size());
  const int draws = static_cast<int>(step.draws.size());
  if (rows == 0 || rows > (tree ? kMaxStepRows : kMaxPrefillRows) ||
      sequences > (tree ? kMaxStepSequences : kMaxPrefillSequences) || draws > kMaxStepRows ||
      step.snapshots.size() > kMaxStepSnapshots) {
    throw std::invalid_argument("a step is empty or larger than the device's limits");
  }
  data.counts = {.cache = step.cache, .rows = rows, .sequences = sequences, .draws = draws};
  std::ranges::copy(step.sequences, data.sequences.begin());
  std::ranges::copy(step.draws, data.draws.begin());
  for (int index = 0; index < sequences; ++index) {
    const BoundSequence& sequence = step.sequences[index];
    for (int i = 0; i < sequence.row_count; ++i) {
      const BoundRow& row = step.rows[sequence.first_row + i];
      data.rows[sequence.first_row + i] = {.hidden_in = row.hidden_in,
                                           .hidden_out = row.hidden_out,
                                           .token_in = row.token_in,
                                           .embedding = row.embedding,
                                           .rope_offsets = row.rope_offsets,
                                           .token = row.token,
                                           .position = sequence.start + i,
                                           .sequence = static_cast<std::int16_t>(index),
                                           .draw = -1};
    }
    if (!tree) continue;
    if (sequence.row_count > kMaxTreeRows) throw std::invalid_argument("a tree has too many rows");
    link_tree(step, sequence, &data.rows[sequence.first_row]);
    add_chains(index, data);
  }
  if (tree) plan_tree_attention(data);
  for (int i = 0; i < draws; ++i) data.rows[step.draws[i].row].draw = static_cast<std::int16_t>(i);
  return {.kind = step.kind,
          .rows = tree ? padded_rows(rows) : rows,
          .sequences = static_cast<int>(std::bit_ceil(step.sequences.size())),
          .draws = padded_rows(draws)};
}

}  // namespace outrider::ops::cuda
