// The plan of a tree step's attention, which needs no GPU: each row must meet each of its keys exactly once.
#include "ops/cuda/attention/tree_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "model/step_builder.h"
#include "ops/cuda/runtime/step_data.h"
#include "ops/numbers.h"
#include "ops/workbench.h"

namespace outrider::ops::cuda {
namespace {

class Batch {
 public:
  // The sequence begins with `common` pages of the family's, and then has pages of its own.
  void add(int family, int common, int start, std::vector<int> parents) {
    std::vector<std::int32_t>& pages = *tables_.emplace_back(std::make_unique<std::vector<std::int32_t>>());
    for (int page = 0; page <= (start + kMaxTreeRows) / kPageTokens; ++page) {
      pages.push_back(page < std::min(common, start / kPageTokens) ? -(family + 1) * 100'000 - page : next_page_++);
    }
    builder_.add_sequence({.page_ids = &pages}, start);
    const StepSequence& built = builder_.step().sequences.back();
    add_sequence(
        step_,
        {.start = start, .pages = pages.data(), .shared_pages = built.shared_pages, .shared_with = built.shared_with},
        parents);
    parents_.push_back(std::move(parents));
  }

  // Checks the plan, and gives the number of pages that its tasks read.
  int check() {
    const auto data = std::make_unique<StepData>();
    describe_step(step_, *data);
    std::vector<std::vector<int>> visits(step_.rows.size());  // of each row, to each of its pages
    for (std::size_t row = 0; row < step_.rows.size(); ++row) {
      visits[row].resize(data->rows[row].position / kPageTokens + 1);
    }
    int read = 0;
    for (const SplitTask task : std::span(data->plan.tasks).first(data->plan.task_count)) {
      const RowGroup& group = data->plan.groups[task.group];
      for (int nth = 0; nth < tree_split_pages(task.split, group.last_page); ++nth, ++read) {
        const int page = page_of_runs(kTreeRuns, tree_split_start(task.split), nth);
        for (int i = 0; i < group.row_count; ++i) {
          const int row = group.rows[i];
          if (page >= std::ssize(visits[row])) continue;
          ++visits[row][page];
          EXPECT_LT(task.split, tree_splits(data->rows[row].position / kPageTokens));
          check_view(group, i, data->rows[row], page);
        }
      }
    }
    for (const std::vector<int>& pages : visits) EXPECT_EQ(std::ranges::count(pages, 1), std::ssize(pages));
    return read;
  }

 private:
  void check_view(const RowGroup& group, int i, const RowData& row, int page) const {
    const BoundSequence& sequence = step_.sequences[row.sequence];
    EXPECT_EQ(group.pages[page], sequence.pages[page]);
    const int last_key = (page + 1) * kPageTokens - 1;
    EXPECT_EQ(std::min(last_key, group.first_position + i), std::min(last_key, row.position));
    if (last_key < sequence.start) return;
    const std::vector<int> path = path_to(parents_[row.sequence], group.rows[i] - sequence.first_row);
    EXPECT_EQ(group.start, sequence.start);
    EXPECT_TRUE(std::equal(path.begin(), path.end(), group.path.begin()));
    EXPECT_TRUE(group.moved || path.back() + 1 == std::ssize(path));
  }

  StepBuilder builder_;
  BoundStep step_;
  std::vector<std::unique_ptr<std::vector<std::int32_t>>> tables_;
  std::vector<std::vector<int>> parents_;
  int next_page_ = 0;
};

TEST(TreePlan, EachRowMeetsEachKeyOnce) {
  Random random;
  for (const int longest : {3, 40, 600, 2100}) {
    for (int trial = 0; trial < 8; ++trial) {
      Batch batch;
      for (int i = 0; i < 12; ++i) {
        // Many trees cross the end of a page.
        const int start = std::max(0, random.below(longest) / 2 * 2 * kPageTokens + 4 - random.below(20));
        batch.add(random.below(2), random.below(2 * longest), start,
                  random.tree(1 + random.below(i % 2 == 0 ? 4 : 16)));
      }
      batch.check();
    }
  }
}

TEST(TreePlan, TheLargestStepFits) {
  Batch batch;
  std::vector<int> star(kMaxTreeRows);
  star[0] = -1;
  for (int rows = 0; rows < kMaxStepRows; rows += kMaxTreeRows) batch.add(0, 100, 70'000, star);
  batch.check();
}

TEST(TreePlan, RequestsReadACommonPrefixTogether) {
  Batch batch;
  for (int i = 0; i < 8; ++i) batch.add(0, 184, 200 * kPageTokens, chain(4));
  EXPECT_EQ(batch.check(), 2 * 184 + 8 * (201 - 184));
}

}  // namespace
}  // namespace outrider::ops::cuda
