#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/options.h"
#include "engine/sequence.h"
#include "model/model.h"
#include "spec/drafters/mtp_drafter.h"
#include "spec/planner/planner.h"

namespace outrider {

// Throws std::invalid_argument if the options contradict each other or ask for a drafter that is missing.
void check_speculation(const SpeculationOptions& options, bool has_mtp, bool has_block_drafter = false);

// Runs the drafters as the planner and the options say, and counts the results.
class Speculator {
 public:
  Speculator(Model& model, ops::Device& device, SpeculationOptions options, EngineStats& stats,
             std::unique_ptr<spec::Drafter> block_drafter = nullptr);

  void set_options(SpeculationOptions options) { options_ = std::move(options); }
  [[nodiscard]] std::vector<std::string> names_in_use() const;
  [[nodiscard]] SpeculationReport report(const Sequence& sequence) const { return sequence.tally.report(names_); }
  spec::Planner& planner() { return planner_; }

  // Every loaded drafter reads every prompt, since a cached prefix may go to any later request.
  void before_prefill(std::span<ops::Row> rows);
  void after_prefill(const spec::Text& text, int start, int rows);

  // After this, drafts() gives what each of the sequences should verify.
  void plan(std::span<Sequence* const> sequences);
  static spec::Tree drafts(const Sequence& sequence) { return sequence.draft_state->tree(); }
  // Work that can wait until the verification is under way.
  void digest();
  // Of the planned drafts, `verified` were run; the text has grown by `emitted`.
  void settle(Sequence& sequence, const spec::Tree& verified, std::span<const TokenId> emitted);
  void finish(int rows, std::optional<double> seconds) { planner_.verified(rows, seconds); }

 private:
  [[nodiscard]] bool uses(int source) const;
  [[nodiscard]] spec::Orders orders(int requests) const;
  [[nodiscard]] PlainCause plain_cause(const Sequence& sequence) const;
  void prepare(Sequence& sequence);
  static spec::Drafter::Job job_of(Sequence& sequence, int source);
  void gather_jobs(std::span<Sequence* const> sequences, int source);
  bool gather_early_jobs(std::span<Sequence* const> sequences);
  void begin_plan(std::span<Sequence* const> sequences);
  // Each gives those who take the next stepwise step.
  std::span<const int> plan_then_draft(std::span<Sequence* const> sequences);
  std::span<const int> plan_while_drafting(std::span<Sequence* const> sequences);
  template <typename Run>
  std::span<const int> time_drafter(int source, Run run);
  std::span<const int> run_drafter(std::span<Sequence* const> sequences, std::span<const int> drafting, int source);
  void watch_acceptance(const Sequence& sequence, int source, TokenId emitted);

  const Shortlists& shortlists_;
  ops::Device& device_;
  SpeculationOptions options_;
  EngineStats& stats_;
  std::array<std::unique_ptr<spec::Drafter>, spec::kSources> drafters_;
  spec::MtpDrafter* mtp_ = nullptr;  // the stepwise one
  std::array<std::string, spec::kSources> names_;
  std::array<int, spec::kSources> places_{};  // in EngineStats::by_drafter
  spec::Planner planner_;
  spec::Orders orders_;
  std::array<double, spec::kSources> planning_seconds_{};
  double opening_seconds_ = 0;  // of the planning before a round's first step
  std::vector<spec::DraftState*> draft_states_;
  std::vector<spec::Drafter::Job> jobs_;
  std::vector<spec::Drafter::Job> early_jobs_;
  std::array<DraftCounts, spec::kSources> first_drafts_{};  // verified or not
};

}  // namespace outrider
