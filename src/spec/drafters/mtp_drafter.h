#pragma once

#include "model/model.h"
#include "spec/drafters/drafter.h"

namespace outrider::spec {

// Drafts with the model's own MTP layer, one token a step for all requests together.
//
// The layer's row at position p is made from token p and the hidden state of p - 1. Rows that its cache lacks are a
// request's backlog: the first step of a round carries them, and a request that is not drafting lets them pile up
// until its ring of hidden states is full.
class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(Model& model, ops::Device& device);

  [[nodiscard]] std::string_view name() const override { return "mtp"; }
  void before_prefill(std::span<ops::Row> rows) override;
  void after_prefill(const Text& text, int start, int rows) override;
  std::unique_ptr<State> open(const Text& text) override;
  int extend(std::span<const Job> jobs) override;
  [[nodiscard]] int rows_behind(const Text& text, const State& state) const override;
  void keep_up(std::span<const Job> jobs) override;
  [[nodiscard]] bool leaves_out(const Job& job, TokenId token) const override {
    return model_.shortlists().first_with(token) > job.shortlist;
  }

  // The two halves of extend(). The device works between them.
  int start_step(std::span<const Job> jobs);
  void finish_step(std::span<const Job> jobs);

 private:
  ops::Row& add_rows(const Text& text, int start, std::span<const TokenId> tokens);
  ops::Row& add_backlog(const Job& job, int count);
  void flush(std::span<const Job> jobs, int keep);

  Model& model_;
  ops::Device& device_;
  ops::Buffer prefill_buffer_;
  ops::Handle prefill_hidden_;
  StepBuilder builder_;
};

}  // namespace outrider::spec
