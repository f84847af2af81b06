#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/masks.h"
#include "engine/memory/midway_snapshots.h"
#include "engine/memory/residency.h"
#include "engine/speculator.h"

namespace outrider {

// Chunked prefill. It leaves snapshots in the prefix cache where later prompts are likely to part from this one.
class Prefill {
 public:
  Prefill(Model& model, ops::Device& device, Residency& residency, Speculator& speculator, Masks& masks,
          EngineStats& stats);

  // How long decoding requests may be kept waiting.
  [[nodiscard]] double stall_seconds() const { return pace_.stall_seconds; }
  // Gives the rows that take about so long.
  [[nodiscard]] int rows_in(double seconds) const;
  // Runs one chunk; the last gives the first token. `running` includes the sequence.
  void run_chunk(Sequence& sequence, std::span<const std::unique_ptr<Sequence>> running, bool others_decode);
  // Keeps what was prefilled of a cancelled prompt, for the retry that often follows.
  void abandon(const Sequence& sequence);

 private:
  using Cut = PrefillProgress::Cut;
  struct Pace {
    double stall_seconds;
    double alone_seconds;  // of a chunk when nobody is decoding, which bounds the wait of a new or cancelled request
    int least_rows;
    int shortest_prefix;  // worth a snapshot and the extra step that it takes
  };

  int rows_before_cut(const Sequence& sequence, int rows);
  void plan_cuts(Sequence& sequence, std::span<const std::unique_ptr<Sequence>> running);
  void build_step(Sequence& sequence, int rows);
  void take_draws(Sequence& sequence, std::span<const ops::Drawn> drawn);

  Model& model_;
  ops::Device& device_;
  Residency& residency_;
  Speculator& speculator_;
  Masks& masks_;
  EngineStats& stats_;
  Pace pace_;
  double rows_per_second_;
  MidwaySnapshots midway_;
  StepBuilder builder_;
};

}  // namespace outrider
