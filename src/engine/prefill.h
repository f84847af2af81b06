#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/image_rows.h"
#include "engine/masks.h"
#include "engine/memory/residency.h"
#include "engine/prefill_costs.h"
#include "engine/speculator.h"

namespace outrider {

// Chunked prefill. A step holds chunks of several prompts, and leaves snapshots in the prefix cache where later prompts
// are likely to part from them.
class Prefill {
 public:
  Prefill(Model& model, ops::Device& device, Residency& residency, Speculator& speculator, Masks& masks,
          EngineStats& stats, vision::Tower* tower);

  // Whether the prompts are more than one step can take between rounds of that length.
  [[nodiscard]] bool overflows(std::span<Sequence* const> prompts, double round_seconds) const;
  // What a step and the round after it should take together.
  [[nodiscard]] double gap_seconds() const;
  // What a step costs however few rows it has.
  [[nodiscard]] double fixed_seconds() const { return costs_.fixed_seconds(); }
  // Runs one step, with as much of the prompts as fits, in their order. A prompt's last chunk gives its first token.
  // If the step fails, so do its requests. `round_seconds` is empty if no request decodes.
  void run(std::span<Sequence* const> prompts, std::optional<double> round_seconds);
  // Keeps what was prefilled of a cancelled prompt, for the retry that often follows.
  void abandon(const Sequence& sequence);

 private:
  using Cut = PrefillProgress::Cut;
  struct Pace {
    int least_rows;
    int shortest_prefix;  // that is worth a snapshot
  };
  // A snapshot that the step will take.
  struct Reservation {
    const Sequence* sequence;
    Cut cut;
    int last_row;  // of the step, before the cut
    ops::Handle room;
  };

  [[nodiscard]] double budget(std::optional<double> round_seconds) const;
  [[nodiscard]] bool follows_a_chunk(const Sequence& sequence) const;
  [[nodiscard]] int rows_for(const Sequence& sequence, double seconds) const;
  void plan_cuts(Sequence& sequence, int shared, std::span<Sequence* const> prompts);
  int reserve_snapshots(Sequence& sequence, int rows);
  void add_chunk(Sequence& sequence, int rows, ops::Handle mask);
  void fill_step(std::span<Sequence* const> prompts, double seconds);
  void take_draws(std::span<const ops::Drawn> drawn);
  void run_step();
  void log_progress();

  Model& model_;
  ops::Device& device_;
  Residency& residency_;
  Speculator& speculator_;
  Masks& masks_;
  EngineStats& stats_;
  ImageRows images_;
  Pace pace_;
  PrefillCosts costs_;
  std::chrono::steady_clock::time_point next_progress_line_;
  StepBuilder builder_;
  std::vector<Sequence*> members_;  // by the step's sequences
  std::vector<Reservation> reservations_;
};

}  // namespace outrider
