#include "spec/drafters/mtp_drafter.h"

#include <algorithm>
#include <utility>

namespace outrider::spec {
namespace {

constexpr int kRowsWorthALaunch = 48;

struct Progress final : Drafter::State {
  int cached = 0;  // positions whose rows were made from the model's own states
};

int& cached(const Drafter::Job& job) { return static_cast<Progress*>(job.state)->cached; }

int backlog(const Drafter::Job& job) { return job.chain->size == 0 ? job.text->size() - cached(job) : 0; }

int rows_before_drafting(std::span<const Drafter::Job> jobs) {
  int rows = 0;
  for (const Drafter::Job& job : jobs) rows += std::max(0, backlog(job) - 1);
  return rows;
}

bool fits_one_step(std::span<const Drafter::Job> jobs, int max_rows) {
  int rows = 0;
  for (const Drafter::Job& job : jobs) {
    if (backlog(job) > ops::kMaxTreeRows) return false;
    rows += std::max(1, backlog(job));
  }
  return rows <= max_rows;
}

}  // namespace

MtpDrafter::MtpDrafter(Model& model, ops::Device& device)
    : model_(model),
      device_(device),
      prefill_buffer_(device.allocate(model.options().max_prefill_rows * model.hidden_bytes())),
      prefill_hidden_(model.handles().add(prefill_buffer_.get(), model.hidden_bytes())) {}

void MtpDrafter::before_prefill(std::span<ops::Row> rows) {
  for (int i = 0; i < std::ssize(rows); ++i) rows[i].hidden_out = prefill_hidden_.at(i);
}

void MtpDrafter::after_prefill(const Text& text, int start, int rows) {
  builder_.start(ops::StepKind::Prefill);
  builder_.add_sequence(text.memory, start);
  builder_.add_row(text.tokens[start]).hidden_in = start > 0 ? text.memory.hidden_at(start - 1) : ops::Handle{};
  for (int i = 1; i < rows; ++i) builder_.add_row(text.tokens[start + i]).hidden_in = prefill_hidden_.at(i - 1);
  model_.run_mtp(builder_.step());
  const ops::HandleTable& handles = model_.handles();
  device_.copy(handles.address(text.memory.hidden_at(start + rows - 1)), handles.address(prefill_hidden_.at(rows - 1)),
               model_.hidden_bytes());
}

std::unique_ptr<Drafter::State> MtpDrafter::open(const Text& text) {
  auto progress = std::make_unique<Progress>();
  progress->cached = text.size() - 1;
  return progress;
}

// Both give the last row.
ops::Row& MtpDrafter::add_rows(const Text& text, int start, std::span<const TokenId> tokens) {
  builder_.add_sequence(text.memory, start);
  for (int i = 0; i < std::ssize(tokens); ++i) {
    builder_.add_row(tokens[i]).hidden_in = text.memory.hidden_at(start + i - 1);
  }
  return builder_.rows().back();
}

ops::Row& MtpDrafter::add_backlog(const Job& job, int count) {
  const int start = std::exchange(cached(job), cached(job) + count);
  return add_rows(*job.text, start, std::span(job.text->tokens).subspan(start, count));
}

// Takes up to a tree's worth of rows off each backlog, leaving at least `keep`.
void MtpDrafter::flush(std::span<const Job> jobs, int keep) {
  builder_.start(ops::StepKind::Tree);
  for (const Job& job : jobs) {
    const int count = std::min(backlog(job) - keep, ops::kMaxTreeRows);
    if (count <= 0) continue;
    if (builder_.row_count() + count > model_.options().max_tree_rows) {
      model_.run_mtp(builder_.step());
      builder_.start(ops::StepKind::Tree);
    }
    add_backlog(job, count);
  }
  model_.run_mtp(builder_.step());
  device_.wait();
}

int MtpDrafter::extend(std::span<const Job> jobs) {
  const int rows = start_step(jobs);
  finish_step(jobs);
  return rows;
}

int MtpDrafter::start_step(std::span<const Job> jobs) {
  const int behind = rows_before_drafting(jobs);
  // In a step of their own, the rows of a backlog skip most of the layer.
  if (behind >= (device_.traits().batches_cheaply ? kRowsWorthALaunch : 1)) flush(jobs, 1);
  while (!fits_one_step(jobs, model_.options().max_tree_rows)) flush(jobs, 1);
  builder_.start(ops::StepKind::Tree);
  for (const Job& job : jobs) {
    const auto drafts = std::span(job.chain->tokens).first(job.chain->size);
    const int last = job.text->size() - 1 + job.chain->size;
    ops::Row& row = drafts.empty() ? add_backlog(job, backlog(job)) : add_rows(*job.text, last, drafts.last(1));
    // The layer's own output stands in for the model's state until verification overwrites it.
    row.hidden_out = job.text->memory.hidden_at(last);
    builder_.add_draw(job.text->draft_draw_after(drafts));
  }
  model_.run_mtp(builder_.step(), shortlist_for(jobs));
  return behind + static_cast<int>(jobs.size());
}

void MtpDrafter::finish_step(std::span<const Job> jobs) {
  const std::span<const ops::Drawn> drawn = device_.wait();
  for (std::size_t i = 0; i < jobs.size(); ++i) push_drawn(*jobs[i].chain, drawn[i]);
}

int MtpDrafter::rows_behind(const Text& text, const State& state) const {
  return text.size() - 1 - static_cast<const Progress&>(state).cached;
}

void MtpDrafter::keep_up(std::span<const Job> jobs) {
  if (std::ranges::any_of(jobs, [](const Job& job) { return backlog(job) >= ops::kMaxTreeRows; })) flush(jobs, 0);
}

}  // namespace outrider::spec
