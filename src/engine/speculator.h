#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/options.h"
#include "engine/sequence.h"
#include "spec/drafters/drafter.h"
#include "spec/planner/planner.h"

namespace outrider {

// Throws std::invalid_argument if the options contradict each other or ask for a drafter that is missing.
void check_speculation(const SpeculationOptions& options, bool has_mtp, bool has_block_drafter = false);

// Joins the planner to the engine: it runs and times the drafters as the planner asks, and counts the results.
class Speculator final : private spec::DraftRunner {
 public:
  Speculator(Model& model, ops::Device& device, SpeculationOptions options, EngineStats& stats,
             std::vector<std::unique_ptr<spec::Drafter>> drafters);

  void set_options(SpeculationOptions options);
  [[nodiscard]] std::vector<std::string> names_in_use() const;
  // Warm-up fills these. The drafter must be loaded.
  spec::CostModel& verify_costs() { return planner_.verify_costs(); }
  spec::CostModel& drafter_costs(DrafterChoice choice);

  // Every loaded drafter follows every prefill, since a cached prefix may go to any later request.
  void before_prefill(std::span<ops::Row> rows) {
    for (const Loaded& loaded : drafters_) loaded.drafter->before_prefill(rows);
  }
  void after_prefill(const ops::Step& step, std::span<const spec::Text* const> texts) {
    for (const Loaded& loaded : drafters_) loaded.drafter->after_prefill(step, texts);
  }

  // A round calls these in the order that spec::Planner describes. The first leaves each sequence its drafts.
  void plan(std::span<Sequence* const> sequences, std::optional<double> most_verify_seconds);
  void learn();
  // `verified` is the part of the sequence's drafts that was run, and its text has grown by `emitted`.
  void observe_tokens(Sequence& sequence, const spec::Tree& verified, std::span<const TokenId> emitted);
  void observe_verification(int rows, std::optional<double> seconds) { planner_.observe_verification(rows, seconds); }

 private:
  struct Loaded {
    std::unique_ptr<spec::Drafter> drafter;
    spec::Drafter::Traits traits;
    bool in_use = false;
    std::vector<spec::Drafter::Job> jobs;  // of its latest call
    double planning_seconds = 0;           // that followed its latest step
    DraftCounts first_drafts;              // verified or not
  };

  [[nodiscard]] std::optional<int> backlog(int drafter, int request) const override;
  void start(int drafter, std::span<const int> requests) override;
  Measured finish(int drafter) override;

  [[nodiscard]] spec::DraftShape shape(int requests) const;
  [[nodiscard]] RequestSpeculation::Cause plain_cause(const Sequence& sequence) const;
  void prepare(Sequence& sequence);
  static spec::Drafter::Job job_of(Sequence& sequence, int drafter);

  const Shortlists& shortlists_;
  ops::Device& device_;
  SpeculationOptions options_;
  EngineStats& stats_;
  spec::Planner planner_;
  std::vector<Loaded> drafters_;
  std::span<Sequence* const> sequences_;  // of the round
  std::vector<spec::RoundRequest> requests_;

  // A step's time includes the host's planning after it, which is known only from the drafter's step before.
  Stopwatch planning_watch_;
  double opening_seconds_ = 0;                    // of the planning before a round's first step
  double* planning_seconds_ = &opening_seconds_;  // where the planning now under way is counted
  Stopwatch step_watch_;
  int graphs_before_step_ = 0;
};

}  // namespace outrider
