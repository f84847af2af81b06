#pragma once

#include "model/model.h"
#include "spec/drafters/drafter.h"

namespace outrider::spec {

// Drafts with the model's DFlash, DSpark or DFlash2 checkpoint: whole chains for all requests in one step.
// The model's own steps fill the draft's cache, so a request may skip any number of rounds.
class BlockDrafter final : public Drafter {
 public:
  BlockDrafter(Model& model, ops::Device& device) : model_(model), device_(device) {}

  [[nodiscard]] std::string_view name() const override;
  std::unique_ptr<State> open(const Text& text) override;
  int extend(std::span<const Job> jobs) override;
  [[nodiscard]] bool leaves_out(const Job& job, TokenId token) const override {
    return !model_.block_head_has(token, job.shortlist);
  }

 private:
  void add_block(const Job& job);
  void run_blocks(std::span<const Job> jobs);

  Model& model_;
  ops::Device& device_;
  StepBuilder builder_;
};

}  // namespace outrider::spec
