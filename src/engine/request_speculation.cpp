#include "engine/request_speculation.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace outrider {

void RequestSpeculation::count_drafts(const spec::Tree& verified, int accepted) {
  for (DraftCounts* counts : {&counts_.total, &counts_.by_drafter[plan_->drafter].second}) {
    counts->drafted += verified.size;
    counts->accepted += accepted;
  }
  for (const spec::Tree::Draft& draft : verified.drafts()) {
    if (draft.depth == std::ssize(counts_.by_position)) counts_.by_position.emplace_back();
    ++counts_.by_position[draft.depth].drafted;
  }
  for (int depth = 0; depth < accepted; ++depth) ++counts_.by_position[depth].accepted;
}

SpeculationReport RequestSpeculation::report() const {
  constexpr std::array<const char*, CauseCount> kReasons{
      "speculation is turned off",
      "the request asked for no speculation",
      "the draft ladder gives no drafts to this many requests at once",
      "MTP is not in use, and lookup found nothing earlier in the text to continue",
      "drafts would have cost more time than they saved, at this load and acceptance",
      "the output constraint refused the drafts",
      "the reply ended before a draft could help"};
  SpeculationReport report = counts_;
  std::erase_if(report.by_drafter, [](const auto& drafter) { return drafter.second.drafted == 0; });
  const int plain = std::accumulate(plain_rounds_.begin(), plain_rounds_.end(), 0);
  const auto commonest =
      plain > 0 ? static_cast<Cause>(std::ranges::max_element(plain_rounds_) - plain_rounds_.begin()) : Ending;
  if (plain == report.rounds) {
    report.reason = kReasons[commonest];
  } else if (4 * plain > report.rounds && commonest != Ending) {
    report.reason = fmt::format("{} of {} rounds were plain: {}", plain, report.rounds, kReasons[commonest]);
  }
  return report;
}

}  // namespace outrider
