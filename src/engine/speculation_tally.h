#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "engine/request.h"
#include "spec/planner/draft_state.h"

namespace outrider {

// Why a request verified no draft in a round.
enum class PlainCause : std::uint8_t { Off, Never, Ladder, NoMatch, NotPaying, Refused, Ending };

// How speculation went for one request.
class SpeculationTally {
 public:
  void add_plain(PlainCause cause);
  void add_drafted(int source, const spec::Tree& drafted, int accepted);
  void add_undraftable() { ++undraftable_; }
  // `names` has the drafter of each source.
  [[nodiscard]] SpeculationReport report(std::span<const std::string> names) const;

 private:
  int rounds_ = 0;
  int undraftable_ = 0;
  std::array<int, static_cast<int>(PlainCause::Ending) + 1> plain_{};
  std::array<DraftCounts, spec::kMaxDepth> by_position_{};
  std::array<DraftCounts, spec::kSources> by_source_{};
};

}  // namespace outrider
