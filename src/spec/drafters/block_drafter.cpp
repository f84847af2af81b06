#include "spec/drafters/block_drafter.h"

#include "model/checkpoint/draft_config.h"

namespace outrider::spec {
namespace {

struct Progress final : Drafter::State {
  int noted = 0;  // tokens that the shortlist has been told of
};

}  // namespace

std::string_view BlockDrafter::name() const { return model_.block_draft()->name(); }

std::unique_ptr<Drafter::State> BlockDrafter::open(const Text& /*text*/) { return std::make_unique<Progress>(); }

void BlockDrafter::note_tokens(const Job& job) {
  int& noted = static_cast<Progress*>(job.state)->noted;
  model_.note_tokens(std::span(job.text->tokens).subspan(noted));
  noted = job.text->size();
}

void BlockDrafter::add_block(const Job& job) {
  const DraftConfig& config = *model_.block_draft();
  const Text& text = *job.text;
  const int first_row = static_cast<int>(step_.rows.size());
  const int rows = config.rows(job.limit);
  step_.sequences.push_back({.first_row = first_row, .row_count = rows, .start = text.size() - 1, .pages = text.pages});
  for (int i = 0; i < rows; ++i) {
    step_.rows.push_back({i == 0 ? text.tokens.back() : config.mask_token, i - 1});
    if (i < config.first_draw_row()) continue;
    ops::Draw& draw = step_.draws.emplace_back(text.draw_after({}, first_row + i));
    draw.position += i - config.first_draw_row();
    draw.top_logprobs = -1;
    draw.runners_up = true;
  }
}

void BlockDrafter::run_blocks(std::span<const Job> jobs) {
  step_.cache = jobs[0].text->cache;
  step_.rows.clear();
  step_.sequences.clear();
  step_.draws.clear();
  for (const Job& job : jobs) {
    note_tokens(job);
    add_block(job);
  }
  model_.run_block(step_);
  const ops::Drawn* drawn = device_.wait().data();
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    for (int row = model_.block_draft()->first_draw_row(); row < step_.sequences[i].row_count; ++row, ++drawn) {
      push_drawn(*jobs[i].chain, *drawn);
    }
  }
}

int BlockDrafter::extend(std::span<const Job> jobs) {
  int all_rows = 0;
  while (!jobs.empty()) {
    std::size_t count = 0;
    for (int rows = 0; count < jobs.size(); ++count) {
      rows += model_.block_draft()->rows(jobs[count].limit);
      if (rows > model_.options().max_tree_rows && count > 0) break;
    }
    run_blocks(jobs.first(count));
    all_rows += static_cast<int>(step_.rows.size());
    jobs = jobs.subspan(count);
  }
  return all_rows;
}

void BlockDrafter::keep_up(std::span<const Job> jobs) {
  for (const Job& job : jobs) note_tokens(job);
}

}  // namespace outrider::spec
