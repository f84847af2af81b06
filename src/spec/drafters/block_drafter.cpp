#include "spec/drafters/block_drafter.h"

#include "model/checkpoint/draft_config.h"

namespace outrider::spec {

std::string_view BlockDrafter::name() const { return model_.block_draft()->name(); }

std::unique_ptr<Drafter::State> BlockDrafter::open(const Text& /*text*/) { return std::make_unique<State>(); }

void BlockDrafter::add_block(const Job& job) {
  const DraftConfig& config = *model_.block_draft();
  const Text& text = *job.text;
  builder_.add_sequence(text.memory, text.size() - 1);
  for (int i = 0; i < config.rows(job.limit); ++i) {
    builder_.add_row(i == 0 ? text.tokens.back() : config.mask_token);
    if (i >= config.first_draw_row())
      builder_.add_draw(text.draft_draw_after({})).position += i - config.first_draw_row();
  }
}

void BlockDrafter::run_blocks(std::span<const Job> jobs) {
  builder_.start(ops::StepKind::Tree);
  for (const Job& job : jobs) add_block(job);
  model_.run_block(builder_.step(), shortlist_for(jobs));
  const ops::Drawn* drawn = device_.wait().data();
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    for (int row = model_.block_draft()->first_draw_row(); row < builder_.step().sequences[i].row_count;
         ++row, ++drawn) {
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
    all_rows += builder_.row_count();
    jobs = jobs.subspan(count);
  }
  return all_rows;
}

}  // namespace outrider::spec
