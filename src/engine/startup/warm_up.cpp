#include "engine/startup/warm_up.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "engine/stopwatch.h"
#include "model/checkpoint/draft_checkpoint.h"

namespace outrider {
namespace {

constexpr int kMostStates = 32;  // the sequences of a larger step share them
constexpr int kRoomDivisor = 8;  // of the free memory, for the made-up requests' states
constexpr int kStart = 32;       // of each made-up tree, in its sequence's one page

// The most useful first: every size to which rows are padded, and once the size just past it. A crowd's steps are slow,
// so it gets only those without drafts and with one for each request.
std::vector<spec::StepShape> usual_shapes(int sequences, int most_rows) {
  std::vector<spec::StepShape> shapes;
  for (const int rows : {1, 4, 2, 8, 3, 5, 16, 9}) shapes.push_back({rows, 1});
  for (int requests = 2; requests <= sequences; requests *= 2) {
    if (requests > kMostStates) {
      shapes.push_back({requests, requests});
      if (2 * requests <= most_rows) shapes.push_back({2 * requests, requests});
      continue;
    }
    const int most = std::min({requests * ops::kMaxTreeRows, ops::kUsualStepRows, most_rows});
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
      : model_(model), device_(device) {
    const auto allocate = [&](std::size_t bytes) { return buffers_.emplace_back(device.allocate(bytes)).get(); };
    ops::HandleTable& handles = model.handles();
    const ops::Handle cache = handles.add(allocate(pages * model.page_bytes()));
    std::vector<std::int32_t> table(pages);
    std::iota(table.begin(), table.end(), 0);
    const ops::Handle page_table = handles.add(allocate(pages * sizeof table[0]), sizeof table[0]);
    device.upload(handles.address(page_table), std::as_bytes(std::span(table)));
    for (int i = 0; i < sequences; ++i) {
      std::byte* state = allocate(layout.bytes);
      states_.push_back(
          {cache, page_table, handles.add(state + layout.recurrent), handles.add(state + layout.pending)});
    }
  }

  void prefill(int rows) {
    builder_.start(ops::StepKind::Prefill);
    add_sequence(0, rows, rows - 1, {});
    model_.run(builder_.step());
    builder_.start(ops::StepKind::Prefill);
    add_sequence(0, rows, rows, {});
    if (model_.has_mtp()) model_.run_mtp(builder_.step());
    device_.wait();
  }

  // Each gives the seconds of the step.
  double verify(const spec::StepShape& shape, const ops::Draw& draw = {}) {
    build_trees(shape, 0, draw);
    return time([&] { model_.run(builder_.step()); });
  }
  double draft(const spec::StepShape& shape, int shortlist = 0) {
    build_trees(shape, kLastRow, {.runners_up = true});
    return time([&] { model_.run_mtp(builder_.step(), shortlist); });
  }
  double draft_blocks(const spec::StepShape& shape, int shortlist = 0) {
    build_trees(shape, model_.block_draft()->first_draw_row(), {.runners_up = true});
    return time([&] { model_.run_block(builder_.step(), shortlist); });
  }
  void flush(const spec::StepShape& shape) {
    build_trees(shape, ops::kMaxTreeRows, {});
    time([&] { model_.run_mtp(builder_.step()); });
  }

 private:
  static constexpr int kLastRow = -1;

  // The tokens are random, so that the rows go to different experts. No result is used, so sequences may share a state.
  void add_sequence(int start, int rows, int first_draw_row, const ops::Draw& draw) {
    constexpr std::array<std::uint8_t, 1> kRoot{};
    const int index = static_cast<int>(builder_.step().sequences.size());
    SequenceHandles memory = states_[index % states_.size()];
    memory.pages = memory.pages.at(index);
    builder_.add_sequence(memory, start, std::span(kRoot).first(start > 0 ? 1 : 0));
    for (int i = 0; i < rows; ++i) {
      builder_.add_row(static_cast<TokenId>(random_() % model_.options().token_count));
      if (i >= (first_draw_row == kLastRow ? rows - 1 : first_draw_row)) builder_.add_draw(draw);
    }
  }

  void build_trees(const spec::StepShape& shape, int first_draw_row, const ops::Draw& draw) {
    builder_.start(ops::StepKind::Tree);
    for (int i = 0; i < shape.requests; ++i)
      add_sequence(kStart, (shape.rows + i) / shape.requests, first_draw_row, draw);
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
  std::vector<ops::Buffer> buffers_;
  std::vector<SequenceHandles> states_;
  StepBuilder builder_;
  std::minstd_rand random_;
};

// The best of two steps that recorded nothing, or of one where the device is too slow for more.
template <typename Run>
double best_seconds(const ops::Device& device, Run run) {
  constexpr double kSlowSeconds = 0.05;
  double best = std::numeric_limits<double>::infinity();
  for (int timed = 0, tries = 0; timed < 2 && tries < 4; ++tries) {
    const int known = device.graphs();
    best = std::min(best, run());
    if (device.graphs() == known) timed += best > kSlowSeconds ? 2 : 1;
  }
  return best;
}

}  // namespace

void settle_scratch(Model& model, ops::Device& device, const RequestStateLayout& layout) {
  if (!device.traits().commits_memory) return;
  const int prefill_rows = model.options().max_prefill_rows;
  const int rows = model.options().max_tree_rows;
  const spec::StepShape largest{rows, rows / ops::kMaxTreeRows};
  const auto blocks = model.block_draft() != nullptr ? block_shape(model, ops::kMaxStepSequences) : spec::StepShape{};
  Rehearsal rehearsal(model, device, layout, 1, std::max({largest.requests, blocks.requests, pages_for(prefill_rows)}));
  rehearsal.prefill(prefill_rows);
  rehearsal.verify(largest, {.temperature = 1, .top_p = 0.9F, .top_logprobs = ops::kMaxTopLogprobs});
  const int whole = model.shortlists().count() - 1;
  const int mtp_rows = std::min(rows, model.options().max_mtp_rows);
  if (model.has_mtp()) rehearsal.draft({mtp_rows, std::min(largest.requests, mtp_rows)}, whole);
  if (model.block_draft() != nullptr) rehearsal.draft_blocks(blocks, whole);
}

void warm_up(Model& model, ops::Device& device, const RequestStateLayout& layout, std::size_t room, int max_requests,
             Speculator& speculator) {
  const bool graphs = device.traits().records_graphs;
  const auto fitting = [&](std::size_t bytes, int most) {
    return graphs ? static_cast<int>(std::clamp<std::size_t>(room / kRoomDivisor / bytes, 1, most)) : 1;
  };
  const int states = fitting(layout.bytes, std::min(max_requests, kMostStates));
  const int sequences = states < kMostStates ? states : std::max(states, fitting(model.page_bytes(), max_requests));
  Rehearsal rehearsal(model, device, layout, states, sequences);
  // The first steps pay for waking threads and touching memory.
  if (!graphs) rehearsal.verify({1, 1});

  const double budget_seconds = graphs ? 3 : 0.5;
  // Every reply opens with drafts from the whole vocabulary, so those graphs are captured too.
  const int whole = graphs ? model.shortlists().count() - 1 : 0;
  const Stopwatch watch;
  for (const spec::StepShape& shape : usual_shapes(sequences, model.options().max_tree_rows)) {
    if (watch.seconds() > budget_seconds) break;
    speculator.verify_costs().observe(shape, best_seconds(device, [&] { return rehearsal.verify(shape); }));
    if (model.block_draft() != nullptr && shape.rows == shape.requests) {
      const spec::StepShape blocks = block_shape(model, shape.requests);
      const double seconds = best_seconds(device, [&] { return rehearsal.draft_blocks(blocks); });
      speculator.drafter_costs(DrafterChoice::Draft).observe(blocks, seconds);
      if (whole > 0) rehearsal.draft_blocks(blocks, whole);
    }
    if (!model.has_mtp()) continue;
    if (graphs && (shape.rows >= ops::kMaxTreeRows || model.options().offload)) rehearsal.flush(shape);
    if (shape.rows > model.options().max_mtp_rows) continue;
    const double seconds = best_seconds(device, [&] { return rehearsal.draft(shape); });
    speculator.drafter_costs(DrafterChoice::Mtp).observe(shape, seconds);
    if (whole > 0) rehearsal.draft(shape, whole);
  }
}

}  // namespace outrider
