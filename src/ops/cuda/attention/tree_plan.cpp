#include "ops/cuda/attention/tree_plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "ops/cuda/runtime/step_data.h"

namespace outrider::ops::cuda {
namespace {

static_assert(std::has_single_bit<unsigned>(kTreeSplits));
static_assert(tree_split_start(kTreeSplits) - tree_split_start(kLeadingSplits) == kTreeRuns.period);

int split_of(int page) {
  const int recurring = page - tree_split_start(kLeadingSplits);
  return recurring < 0 ? tree_splits(page) - 1 : kLeadingSplits + recurring % kTreeRuns.period / kTreeRuns.pages;
}

class Planner {
 public:
  explicit Planner(StepData& data)
      : data_(data), plan_(data.plan), first_own_split_(static_cast<std::size_t>(data.counts.sequences)) {
    plan_.group_count = 0;
  }

  void run() {
    share_prefixes();
    for (int index = 0; index < data_.counts.sequences; ++index) add_tree(index);
    write_tasks();
  }

 private:
  struct Task {
    SplitTask task;
    int rank;  // the longer, the lower
  };
  struct Sharer {
    int owner;
    int splits;
    int sequence;
  };
  static constexpr int kRanks = 64;

  void add_task(std::vector<Task>& to, const RowGroup& group, int split) {
    const int pages = tree_split_pages(split, group.last_page);
    const int length = std::min(pages, kTreeRuns.pages) + pages / kTreeRuns.pages;
    const auto index = static_cast<std::uint16_t>(&group - plan_.groups.data());
    if (pages > 0) to.push_back({{index, static_cast<std::uint16_t>(split)}, std::max(0, kRanks - 1 - length)});
  }

  // The group sees all keys before `end_page`, which earlier steps wrote.
  RowGroup& add_old_group(const BoundSequence& sequence, int end_page) {
    const int end = end_page * kPageTokens;
    return plan_.groups[plan_.group_count++] = {
               .pages = sequence.pages, .start = end, .first_position = end, .last_page = end_page - 1};
  }

  static void add_rows(RowGroup& group, int first, int count) {
    for (int row = first; row < first + count; ++row) group.rows[group.row_count++] = static_cast<std::int16_t>(row);
  }

  // Gives the sequences that share whole splits, by the one whose pages they share, and then with the most first.
  [[nodiscard]] std::vector<Sharer> find_sharers() const {
    std::vector<int> common(first_own_split_.size());
    for (int index = 0; index < data_.counts.sequences; ++index) {
      const BoundSequence& sequence = data_.sequences[index];
      if (sequence.shared_pages == 0) continue;
      common[index] = sequence.shared_pages;
      common[sequence.shared_with] = std::max(common[sequence.shared_with], common[index]);
    }
    std::vector<Sharer> sharers;
    for (int index = 0; index < data_.counts.sequences; ++index) {
      const BoundSequence& sequence = data_.sequences[index];
      const int splits = tree_splits(std::min(common[index], sequence.start / kPageTokens)) - 1;
      const int owner = sequence.shared_pages > 0 ? sequence.shared_with : index;
      if (splits > 0) sharers.push_back({owner, std::min(splits, kLeadingSplits), index});
    }
    std::ranges::sort(sharers, {}, [](const Sharer& s) { return std::tuple(s.owner, -s.splits, s.sequence); });
    return sharers;
  }

  // Sequences with a common prefix read it together, as many at a time as a group has room for.
  void share_prefixes() {
    const std::vector<Sharer> sharers = find_sharers();
    for (std::size_t first = 0, end = 0; first < sharers.size(); first = end) {
      for (int rows = 0; end < sharers.size() && sharers[end].owner == sharers[first].owner; ++end) {
        rows += data_.sequences[sharers[end].sequence].row_count;
        // One that shares far less would spoil it for the others.
        if (rows > kMaxTreeRows || 2 * sharers[end].splits < sharers[first].splits) break;
      }
      if (end - first < 2) continue;
      const int splits = sharers[end - 1].splits;
      RowGroup& group = add_old_group(data_.sequences[sharers[first].sequence], tree_split_start(splits));
      group.shared = true;
      for (const Sharer& sharer : std::span(sharers).subspan(first, end - first)) {
        add_rows(group, data_.sequences[sharer.sequence].first_row, data_.sequences[sharer.sequence].row_count);
        first_own_split_[sharer.sequence] = splits;
      }
    }
    // Groups take a split at about the same time, so that L2 serves all but the first.
    for (int split = 0; split < kLeadingSplits; ++split) {
      for (const RowGroup& group : std::span(plan_.groups).first(plan_.group_count)) add_task(shared_, group, split);
    }
  }

  // Rows `first` to `end` of the sequence continue one another.
  RowGroup& add_run(const BoundSequence& sequence, int first, int end) {
    const RowData* rows = &data_.rows[sequence.first_row];
    RowGroup& group = plan_.groups[plan_.group_count++];
    group = {.pages = sequence.pages,
             .start = sequence.start,
             .first_position = rows[first].position,
             .last_page = rows[end - 1].position / kPageTokens,
             .moved = rows[first].position != sequence.start + first};
    add_rows(group, sequence.first_row + first, end - first);
    for (auto row = static_cast<std::int8_t>(end - 1); row >= 0; row = rows[row].earlier[0]) {
      group.path[rows[row].position - sequence.start] = row;
    }
    return group;
  }

  // A tree's branches part only for the one or two splits that hold its own keys.
  void add_tree(int index) {
    const BoundSequence& sequence = data_.sequences[index];
    const RowData* rows = &data_.rows[sequence.first_row];
    const int root_page = sequence.start / kPageTokens;
    const int root_split = split_of(root_page);
    const int last_split = split_of((sequence.start + sequence.row_count - 1) / kPageTokens);
    const RowGroup* whole = nullptr;
    for (int first = 0, end = 1; first < sequence.row_count; first = end++) {
      while (end < sequence.row_count && rows[end].earlier[0] == end - 1) ++end;
      RowGroup& run = add_run(sequence, first, end);
      run.shared = run.row_count < sequence.row_count;
      if (!run.shared) whole = &run;
      add_task(own_, run, root_split);
      if (last_split != root_split) add_task(own_, run, last_split);
    }
    if (whole == nullptr) {
      RowGroup& group = add_old_group(sequence, root_page);
      add_rows(group, sequence.first_row, sequence.row_count);
      whole = &group;
    }
    for (int split = first_own_split_[index], end = tree_splits(root_page); split < end; ++split) {
      if (split != root_split && split != last_split) add_task(own_, *whole, split);
    }
  }

  // Shared tasks wait for the tensor cores and the others for memory, so those of one length are mixed evenly.
  void write_tasks() {
    std::array<int, kRanks + 1> places{};
    for (const Task& task : shared_) ++places[task.rank + 1];
    for (const Task& task : own_) ++places[task.rank + 1];
    std::partial_sum(places.begin(), places.end(), places.begin());
    plan_.task_count = places.back();
    for (std::size_t shared = 0, own = 0; shared < shared_.size() || own < own_.size();) {
      const bool takes_shared = own == own_.size() || shared * own_.size() < own * shared_.size();
      const Task& task = takes_shared ? shared_[shared++] : own_[own++];
      plan_.tasks[places[task.rank]++] = task.task;
    }
  }

  const StepData& data_;
  TreePlan& plan_;
  std::vector<int> first_own_split_;  // of each sequence
  std::vector<Task> shared_;
  std::vector<Task> own_;
};

}  // namespace

void plan_tree_attention(StepData& data) { Planner(data).run(); }

}  // namespace outrider::ops::cuda
