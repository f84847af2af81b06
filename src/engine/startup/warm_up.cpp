#include "engine/startup/warm_up.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "engine/stopwatch.h"
#include "model/checkpoint/draft_config.h"

namespace outrider {
namespace {

constexpr int kMostSequences = 32;
constexpr int kStart = 32;  // of each made-up tree, in its sequence's one page

// The most useful first: every size to which rows are padded, and once the size just past it.
std::vector<spec::StepShape> usual_shapes(int sequences) {
  std::vector<spec::StepShape> shapes;
  for (const int rows : {1, 4, 2, 8, 3, 5, 16, 9}) shapes.push_back({rows, 1});
  for (int requests = 2; requests <= sequences; requests *= 2) {
    const int most = std::min(requests * ops::kMaxTreeRows, ops::kMaxStepRows);
    for (int rows = requests; rows <= most; rows = ops::padded_rows(rows + 1)) {
      shapes.push_back({rows, requests});
      if (rows < most && 2 * rows >= requests * ops::kMaxTreeRows) shapes.push_back({rows + 1, requests});
    }
  }
  return shapes;
}

// Whole blocks for so many requests, or for as many as one step takes.
spec::StepShape block_shape(const Model& model, int requests) {
  const int rows = model.block_draft()->block_rows;
  const int fitting = std::min(requests, model.options().max_tree_rows / rows);
  return {fitting * rows, fitting};
}

class Rehearsal {
 public:
  Rehearsal(Model& model, ops::Device& device, const RequestStateLayout& layout, int sequences, int pages)
      : model_(model),
        device_(device),
        layout_(layout),
        cache_(device.allocate(pages * model.page_bytes())),
        page_table_(device.allocate(pages * sizeof(std::int32_t))) {
    std::vector<std::int32_t> table(pages);
    std::iota(table.begin(), table.end(), 0);
    device.upload(page_table_.get(), std::as_bytes(std::span(table)));
    for (int i = 0; i < sequences; ++i) slots_.push_back(device.allocate(layout.bytes));
    step_.cache = cache_.get();
  }

  void run_prompt(int rows) {
    clear(ops::StepKind::Prefill);
    add_sequence(0, rows);
    step_.draws = {{.row = rows - 1}};
    model_.run(step_);
    step_.draws.clear();
    if (model_.has_mtp()) model_.run_mtp(step_);
    device_.wait();
  }

  // Each gives the seconds of the step.
  double verify(const spec::StepShape& shape, const ops::Draw& draw = {}) {
    build_trees(shape);
    for (int row = 0; row < shape.rows; ++row) step_.draws.emplace_back(draw).row = row;
    return time([&] { model_.run(step_); });
  }
  double draft(const spec::StepShape& shape) {
    build_trees(shape);
    for (const ops::StepSequence& part : step_.sequences) {
      step_.draws.push_back({.row = part.first_row + part.row_count - 1, .runners_up = true});
    }
    return time([&] { model_.run_mtp(step_); });
  }
  double draft_blocks(const spec::StepShape& shape) {
    build_trees(shape);
    for (const ops::StepSequence& part : step_.sequences) {
      for (int i = model_.block_draft()->first_draw_row(); i < part.row_count; ++i) {
        step_.draws.push_back({.row = part.first_row + i, .runners_up = true});
      }
    }
    return time([&] { model_.run_block(step_); });
  }
  void flush(const spec::StepShape& shape) {
    build_trees(shape);
    time([&] { model_.run_mtp(step_); });
  }

 private:
  void clear(ops::StepKind kind) {
    step_.kind = kind;
    step_.rows.clear();
    step_.sequences.clear();
    step_.draws.clear();
  }

  // Random tokens, so that the rows go to different experts. Where slots are few, sequences share them: no
  // result is used.
  void add_sequence(int start, int rows) {
    const std::size_t index = step_.sequences.size();
    std::byte* slot = slots_[index % slots_.size()].get();
    step_.sequences.push_back({.first_row = static_cast<int>(step_.rows.size()),
                               .row_count = rows,
                               .start = start,
                               .pages = reinterpret_cast<const std::int32_t*>(page_table_.get()) + index,
                               .state = slot + layout_.state,
                               .pending = slot + layout_.pending,
                               .replay_count = start > 0 ? 1 : 0});
    for (int i = 0; i < rows; ++i) {
      step_.rows.push_back({static_cast<TokenId>(random_() % model_.options().token_count), i - 1});
    }
  }

  void build_trees(const spec::StepShape& shape) {
    clear(ops::StepKind::Tree);
    for (int i = 0; i < shape.requests; ++i) add_sequence(kStart, (shape.rows + i) / shape.requests);
  }

  template <typename Launch>
  double time(Launch launch) {
    const Stopwatch watch;
    launch();
    device_.wait();
    return watch.seconds();
  }

  Model& model_;
  ops::Device& device_;
  RequestStateLayout layout_;
  ops::Buffer cache_;
  ops::Buffer page_table_;
  std::vector<ops::Buffer> slots_;
  ops::Step step_;
  std::minstd_rand random_;
};

// The best of two steps that recorded nothing, or of one where the device is too slow for more.
template <typename Run>
double best_seconds(const ops::Device& device, Run run) {
  constexpr double kSlowSeconds = 0.05;
  double best = std::numeric_limits<double>::infinity();
  for (int timed = 0, tries = 0; timed < 2 && tries < 4; ++tries) {
    const int recordings = device.graphs();
    best = std::min(best, run());
    if (device.graphs() == recordings) timed += best > kSlowSeconds ? 2 : 1;
  }
  return best;
}

}  // namespace

void settle_scratch(Model& model, ops::Device& device, const RequestStateLayout& layout) {
  if (!device.is_gpu()) return;
  const int prompt_rows = model.options().max_prefill_rows;
  Rehearsal rehearsal(model, device, layout, 1, std::max(ops::kMaxStepSequences, pages_for(prompt_rows)));
  rehearsal.run_prompt(prompt_rows);
  const int rows = model.options().max_tree_rows;
  const spec::StepShape largest{rows, rows / ops::kMaxTreeRows};
  rehearsal.verify(largest, {.temperature = 1, .top_p = 0.9F, .top_logprobs = ops::kMaxTopLogprobs});
  if (model.has_mtp()) rehearsal.draft(largest);
  if (model.block_draft() != nullptr) rehearsal.draft_blocks(block_shape(model, ops::kMaxStepSequences));
}

void warm_up(Model& model, ops::Device& device, const RequestStateLayout& layout, std::size_t room, int max_requests,
             spec::Planner& planner) {
  const bool gpu = device.is_gpu();
  const int sequences = gpu ? static_cast<int>(std::clamp<std::size_t>(room / 8 / layout.bytes, 1,
                                                                       std::min(max_requests, kMostSequences)))
                            : 1;
  Rehearsal rehearsal(model, device, layout, sequences, gpu ? kMostSequences : 1);
  // The first steps pay for waking threads and touching memory.
  if (!gpu) rehearsal.verify({1, 1});

  const double budget_seconds = gpu ? 2 : 0.5;
  const Stopwatch watch;
  for (const spec::StepShape& shape : usual_shapes(sequences)) {
    if (watch.seconds() > budget_seconds) break;
    planner.verify_costs().observe(shape, best_seconds(device, [&] { return rehearsal.verify(shape); }));
    if (model.block_draft() != nullptr && shape.rows == shape.requests) {
      const spec::StepShape blocks = block_shape(model, shape.requests);
      planner.block_costs().observe(blocks, best_seconds(device, [&] { return rehearsal.draft_blocks(blocks); }));
    }
    if (!model.has_mtp()) continue;
    planner.draft_costs().observe(shape, best_seconds(device, [&] { return rehearsal.draft(shape); }));
    if (gpu && shape.rows >= ops::kMaxTreeRows) rehearsal.flush(shape);
  }
}

}  // namespace outrider
