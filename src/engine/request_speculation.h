#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/request.h"
#include "spec/drafters/drafter.h"
#include "spec/planner/draft_state.h"

namespace outrider {

// All that speculation keeps for one request. Only the Speculator changes it.
class RequestSpeculation {
 public:
  // The drafts to verify in this round.
  [[nodiscard]] spec::Tree drafts() const { return plan_->tree(); }
  [[nodiscard]] SpeculationReport report() const;

 private:
  friend class Speculator;

  // Why a request verified no draft in a round.
  enum Cause : std::uint8_t { Off, Never, Ladder, NoMatch, NotPaying, Refused, Ending, CauseCount };

  void count_drafts(const spec::Tree& verified, int accepted);

  std::optional<spec::DraftState> plan_;                       // the planner's state, from the first round on
  std::vector<std::unique_ptr<spec::Drafter::State>> states_;  // by drafter; null for one that is not in use
  int shortlist_ = 0;
  SpeculationReport counts_;  // its by_drafter lists every drafter
  std::array<int, CauseCount> plain_rounds_{};
};

}  // namespace outrider
