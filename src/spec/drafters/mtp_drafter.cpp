#include "spec/drafters/mtp_drafter.h"

#include <algorithm>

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
      prompt_hidden_(device.allocate(model.options().max_prefill_rows * model.hidden_bytes())) {}

float* MtpDrafter::prompt_hidden(std::size_t row) const {
  return reinterpret_cast<float*>(prompt_hidden_.get() + row * model_.hidden_bytes());
}

void MtpDrafter::before_prompt(ops::Step& step) {
  for (std::size_t i = 0; i < step.rows.size(); ++i) step.rows[i].hidden_out = prompt_hidden(i);
}

void MtpDrafter::after_prompt(ops::Step& step, const Text& text) {
  const int start = step.sequences[0].start;
  const int rows = step.sequences[0].row_count;
  for (int i = 0; i < rows; ++i) {
    step.rows[i].hidden_in = i > 0 ? prompt_hidden(i - 1) : (start > 0 ? text.hidden.at(start - 1) : nullptr);
    step.rows[i].hidden_out = nullptr;
  }
  step.draws.clear();
  model_.run_mtp(step);
  device_.copy(reinterpret_cast<std::byte*>(text.hidden.at(start + rows - 1)),
               reinterpret_cast<const std::byte*>(prompt_hidden(rows - 1)), model_.hidden_bytes());
}

std::unique_ptr<Drafter::State> MtpDrafter::open(const Text& text) {
  auto progress = std::make_unique<Progress>();
  progress->cached = text.size() - 1;
  model_.note_tokens(text.tokens);
  return progress;
}

void MtpDrafter::clear_step(const Text& text) {
  step_.cache = text.cache;
  step_.rows.clear();
  step_.sequences.clear();
  step_.draws.clear();
}

void MtpDrafter::add_rows(const Text& text, int start, std::span<const TokenId> tokens) {
  const int count = static_cast<int>(tokens.size());
  step_.sequences.push_back(
      {.first_row = static_cast<int>(step_.rows.size()), .row_count = count, .start = start, .pages = text.pages});
  for (int i = 0; i < count; ++i) step_.rows.push_back({tokens[i], i - 1, text.hidden.at(start + i - 1)});
}

void MtpDrafter::add_backlog(const Job& job, int count) {
  const auto tokens = std::span(job.text->tokens).subspan(cached(job), count);
  model_.note_tokens(tokens);
  add_rows(*job.text, cached(job), tokens);
  cached(job) += count;
}

// Takes up to a tree's worth of rows off each backlog, leaving at least `keep`.
void MtpDrafter::flush(std::span<const Job> jobs, int keep) {
  clear_step(*jobs[0].text);
  for (const Job& job : jobs) {
    const int count = std::min(backlog(job) - keep, ops::kMaxTreeRows);
    if (count <= 0) continue;
    if (std::ssize(step_.rows) + count > model_.options().max_tree_rows) {
      model_.run_mtp(step_);
      clear_step(*job.text);
    }
    add_backlog(job, count);
  }
  model_.run_mtp(step_);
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
  if (behind >= (device_.is_gpu() ? kRowsWorthALaunch : 1)) flush(jobs, 1);
  while (!fits_one_step(jobs, model_.options().max_tree_rows)) flush(jobs, 1);
  clear_step(*jobs[0].text);
  for (const Job& job : jobs) {
    const auto drafts = std::span(job.chain->tokens).first(job.chain->size);
    const int last = job.text->size() - 1 + job.chain->size;
    if (drafts.empty()) {
      add_backlog(job, backlog(job));
    } else {
      add_rows(*job.text, last, drafts.last(1));
    }
    // The layer's own output stands in for the model's state until verification overwrites it.
    step_.rows.back().hidden_out = job.text->hidden.at(last);
    step_.draws.push_back(job.text->draw_after(drafts, static_cast<int>(step_.rows.size()) - 1));
    step_.draws.back().top_logprobs = -1;
    step_.draws.back().runners_up = true;
  }
  model_.run_mtp(step_);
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
