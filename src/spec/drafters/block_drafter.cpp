// Drafts with a DFlash, DSpark or DFlash2 checkpoint, which gives whole chains for all requests in one step.
// The target's own steps fill this drafter's KV cache, so a request may skip any number of rounds.
#include "model/checkpoint/draft_checkpoint.h"
#include "spec/drafters/drafter.h"

namespace outrider::spec {
namespace {

class BlockDrafter final : public Drafter {
 public:
  BlockDrafter(Model& model, ops::Device& device) : model_(model), device_(device), config_(*model.block_draft()) {}

  [[nodiscard]] Traits traits() const override { return {config_.name(), "draft", DrafterKind::Block}; }

  // It takes several steps if the blocks do not fit in one.
  int extend(std::span<const Job> jobs) override {
    int all_rows = 0;
    while (!jobs.empty()) {
      std::size_t count = 0;
      for (int rows = 0; count < jobs.size(); ++count) {
        rows += config_.rows(jobs[count].limit);
        if (rows > model_.options().max_tree_rows && count > 0) break;
      }
      run_blocks(jobs.first(count));
      all_rows += builder_.row_count();
      jobs = jobs.subspan(count);
    }
    return all_rows;
  }

  [[nodiscard]] bool leaves_out(const Job& job, TokenId token) const override {
    return !model_.block_head_has(token, job.shortlist);
  }

 private:
  void run_blocks(std::span<const Job> jobs) {
    const int first_draw = config_.first_draw_row();
    builder_.start(ops::StepKind::Tree);
    for (const Job& job : jobs) {
      builder_.add_sequence(job.text->memory, job.text->size() - 1);
      for (int row = 0; row < config_.rows(job.limit); ++row) {
        builder_.add_row(row == 0 ? job.text->tokens.back() : config_.mask_token);
        if (row >= first_draw) builder_.add_draw(job.text->draft_draw_after({})).position += row - first_draw;
      }
    }
    model_.run_block(builder_.step(), shortlist_for(jobs));
    const ops::Drawn* drawn = device_.wait().data();
    for (const Job& job : jobs) {
      for (int row = first_draw; row < config_.rows(job.limit); ++row) push_drawn(*job.chain, *drawn++);
    }
  }

  Model& model_;
  ops::Device& device_;
  const DraftConfig& config_;
  StepBuilder builder_;
};

}  // namespace

std::unique_ptr<Drafter> load_block_drafter(Model* model, ops::Device* device) {
  return model->block_draft() != nullptr ? std::make_unique<BlockDrafter>(*model, *device) : nullptr;
}

}  // namespace outrider::spec
