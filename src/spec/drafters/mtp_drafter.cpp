// Drafts with the model's own MTP layer, one token a step for all requests together.
//
// The layer's row at position p is made from token p and the target's hidden state at p - 1. The rows that its KV cache
// lacks are a request's backlog. A round's first step runs them too, and a request that is not drafting lets them pile
// up until its ring of hidden states is full.
#include <algorithm>
#include <utility>

#include "spec/drafters/drafter.h"

namespace outrider::spec {
namespace {

using Job = Drafter::Job;

constexpr int kRowsWorthAStep = 48;  // so large a backlog is cheaper in a step of its own, even on a GPU

struct Progress final : Drafter::State {
  int cached = 0;  // positions whose rows were made from the target's hidden states
};

int& cached(const Job& job) { return static_cast<Progress*>(job.state)->cached; }

// This counts the row of the text's last token, which gives the first draft, besides the backlog.
int missing_rows(const Job& job) { return job.chain->size == 0 ? job.text->size() - cached(job) : 0; }

bool fits_one_step(std::span<const Job> jobs, int max_rows) {
  int rows = 0;
  for (const Job& job : jobs) {
    if (missing_rows(job) > ops::kMaxTreeRows) return false;
    rows += std::max(1, missing_rows(job));
  }
  return rows <= max_rows;
}

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(Model& model, ops::Device& device)
      : model_(model),
        device_(device),
        prefill_buffer_(device.allocate(model.options().max_prefill_rows * model.hidden_bytes())),
        prefill_hidden_(model.handles().add(prefill_buffer_.get(), model.hidden_bytes())) {}

  [[nodiscard]] Traits traits() const override { return {"mtp", "mtp", DrafterKind::Autoregressive}; }

  void launch(std::span<const Job> jobs) override {
    backlog_rows_ = 0;
    for (const Job& job : jobs) backlog_rows_ += std::max(0, missing_rows(job) - 1);
    // In a step without draws, rows only fill the KV cache and skip the rest of the layer.
    const bool rows_are_cheap = device_.traits().batches_cheaply && !model_.lacks_experts();
    if (backlog_rows_ >= (rows_are_cheap ? kRowsWorthAStep : 1)) catch_up(jobs, 1);
    const int max_rows = std::min(model_.options().max_tree_rows, model_.options().max_mtp_rows);
    while (!fits_one_step(jobs, max_rows)) catch_up(jobs, 1);
    builder_.start(ops::StepKind::Tree);
    for (const Job& job : jobs) {
      const auto drafts = std::span(job.chain->tokens).first(job.chain->size);
      const int last = job.text->size() - 1 + job.chain->size;
      drafts.empty() ? add_missing(job, missing_rows(job)) : add_rows(*job.text, last, drafts.last(1));
      // The layer's own output stands in for the target's hidden state until verification overwrites it.
      builder_.rows().back().hidden_out = job.text->memory.hidden_at(last);
      builder_.add_draw(job.text->draft_draw_after(drafts));
    }
    model_.run_mtp(builder_.step(), shortlist_for(jobs));
  }

  int extend(std::span<const Job> jobs) override {
    const std::span<const ops::Drawn> drawn = device_.wait();
    for (std::size_t i = 0; i < jobs.size(); ++i) push_drawn(*jobs[i].chain, drawn[i]);
    return backlog_rows_ + static_cast<int>(jobs.size());
  }

  void before_prefill(std::span<ops::Row> rows) override {
    for (int i = 0; i < std::ssize(rows); ++i) rows[i].hidden_out = prefill_hidden_.at(i);
  }

  void after_prefill(const ops::Step& step, std::span<const Text* const> texts) override {
    builder_.start(ops::StepKind::Prefill);
    for (std::size_t i = 0; i < texts.size(); ++i) {
      const ops::StepSequence& part = step.sequences[i];
      builder_.add_sequence(texts[i]->memory, part.start);
      ops::Handle hidden = part.start > 0 ? texts[i]->memory.hidden_at(part.start - 1) : ops::Handle{};
      for (const ops::Row& row : std::span(step.rows).subspan(part.first_row, part.row_count)) {
        ops::Row& own = builder_.add_row(row.token);
        own.hidden_in = std::exchange(hidden, row.hidden_out);
        own.embedding = row.embedding;
        own.rope_offsets = row.rope_offsets;
      }
    }
    model_.run_mtp(builder_.step());
    const ops::HandleTable& handles = model_.handles();
    for (std::size_t i = 0; i < texts.size(); ++i) {
      const ops::StepSequence& part = step.sequences[i];
      device_.copy(handles.address(texts[i]->memory.hidden_at(part.start + part.row_count - 1)),
                   handles.address(step.rows[part.first_row + part.row_count - 1].hidden_out), model_.hidden_bytes());
    }
  }

  std::unique_ptr<State> open(const Text& text) override {
    auto progress = std::make_unique<Progress>();
    progress->cached = text.size() - 1;
    return progress;
  }

  [[nodiscard]] int backlog(const Text& text, const State& state) const override {
    return text.size() - 1 - static_cast<const Progress&>(state).cached;
  }

  void keep_up(std::span<const Job> jobs) override {
    if (std::ranges::any_of(jobs, [](auto& job) { return missing_rows(job) >= ops::kMaxTreeRows; })) catch_up(jobs, 0);
  }

  [[nodiscard]] bool leaves_out(const Job& job, TokenId token) const override {
    return model_.shortlists().first_with(token) > job.shortlist;
  }

 private:
  void add_rows(const Text& text, int start, std::span<const TokenId> tokens) {
    builder_.add_sequence(text.memory, start);
    for (const TokenId token : tokens) builder_.add_row(token).hidden_in = text.memory.hidden_at(start++ - 1);
  }

  void add_missing(const Job& job, int count) {
    const int start = std::exchange(cached(job), cached(job) + count);
    add_rows(*job.text, start, std::span(job.text->tokens).subspan(start, count));
  }

  // Runs up to a tree's worth of each request's missing rows, and leaves at least `keep` of them.
  void catch_up(std::span<const Job> jobs, int keep) {
    builder_.start(ops::StepKind::Tree);
    for (const Job& job : jobs) {
      const int count = std::min(missing_rows(job) - keep, ops::kMaxTreeRows);
      if (count <= 0) continue;
      if (builder_.row_count() + count > model_.options().max_tree_rows) {
        model_.run_mtp(builder_.step());
        builder_.start(ops::StepKind::Tree);
      }
      add_missing(job, count);
    }
    model_.run_mtp(builder_.step());
    device_.wait();
  }

  Model& model_;
  ops::Device& device_;
  ops::Buffer prefill_buffer_;
  ops::Handle prefill_hidden_;
  StepBuilder builder_;
  int backlog_rows_ = 0;  // of the latest launch
};

}  // namespace

std::unique_ptr<Drafter> load_mtp_drafter(Model* model, ops::Device* device) {
  return model->has_mtp() ? std::make_unique<MtpDrafter>(*model, *device) : nullptr;
}

}  // namespace outrider::spec
