#pragma once

#include <array>
#include <span>
#include <vector>

#include "spec/planner/decile.h"
#include "spec/planner/draft_state.h"

namespace outrider::spec {

// Gives new drafts their chances and adds them to their proposal's paths, and learns from what became of them.
class AcceptanceModel {
 public:
  // The chances of a position's candidates, best first, given the path before it.
  struct Chances {
    int count = 0;
    std::array<float, kCandidates> all{};

    [[nodiscard]] std::span<const float> view() const { return std::span(all).first(count); }
  };

  explicit AcceptanceModel(std::size_t drafters) : calibrators_(drafters) {}

  // The first rates a whole chain, and cuts it where no path is left. The second rates only its last position.
  void rate_chain(DraftState& request, int drafter, const MinSurvival& least) const;
  Chances rate_last(DraftState& request, int drafter, const MinSurvival& least) const;

  // The request's biases learn from these tokens at once, and the calibrators in learn().
  void observe(DraftState& request, std::span<const TokenId> emitted);
  void learn();
  [[nodiscard]] const std::array<Decile, 10>& deciles() const { return deciles_; }

 private:
  struct Outcome {
    Calibrator* calibrator;
    Rating rating;
    RequestBias bias;  // as it was before the outcome
    bool accepted;
  };

  Chances rate_position(DraftState& request, int drafter, int depth, float parent, const MinSurvival& least) const;
  void rate_model_free_again(DraftState& request, const Chain& other, int first, const MinSurvival& least) const;

  std::vector<std::array<Calibrator, RoleCount>> calibrators_;  // by drafter
  std::array<Decile, 10> deciles_{};
  std::vector<Outcome> outcomes_;  // that the calibrators have yet to see
  std::size_t next_sample_ = 0;
};

}  // namespace outrider::spec
