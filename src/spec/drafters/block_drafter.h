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
  void keep_up(std::span<const Job> jobs) override;

 private:
  void note_tokens(const Job& job);
  void add_block(const Job& job);
  void run_blocks(std::span<const Job> jobs);

  Model& model_;
  ops::Device& device_;
  StepBuilder builder_;
};

}  // namespace outrider::spec
