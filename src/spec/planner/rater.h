#pragma once

#include <array>
#include <span>
#include <vector>

#include "spec/planner/decile.h"
#include "spec/planner/draft_state.h"

namespace outrider::spec {

// Gives drafts their chances and ranks them, and learns from what became of them.
class Rater {
 public:
  // Of a position's candidates, best first, given the path before it.
  struct Chances {
    int count = 0;
    std::array<float, kCandidates> all{};

    [[nodiscard]] std::span<const float> view() const { return std::span(all).first(count); }
  };

  static void open(DraftState& draft_state);

  // Both add the new drafts to the source's ranking. A whole chain is cut where nothing can follow any more.
  void rate_whole(DraftState& draft_state, int source, const Floors& floors) const;
  Chances rate_step(DraftState& draft_state, const Floors& floors) const;

  // The request learns at once, and the calibrators in digest().
  void judge(DraftState& draft_state, std::span<const TokenId> emitted);
  void digest();
  [[nodiscard]] const std::array<Decile, 10>& deciles() const { return deciles_; }

 private:
  struct Outcome {
    int source;
    int role;
    Rating rating;
    Leaning leaning;  // from before it
    bool accepted;
  };

  Chances rate_position(DraftState& draft_state, int source, int depth, float reach, const Floors& floors) const;
  void rate_instant_again(DraftState& draft_state, const Chain& rival, int first, const Floors& floors) const;
  void note(RatedChain& rated, int source, int role, const Rating& rating, bool accepted);

  std::array<std::array<Calibrator, kRoles>, kSources> calibrators_;
  std::array<Decile, 10> deciles_{};
  std::vector<Outcome> undigested_;
  std::size_t next_lesson_ = 0;
};

}  // namespace outrider::spec
