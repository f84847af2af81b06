#include "engine/speculation_tally.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace outrider {
namespace {

const char* explain(PlainCause cause) {
  switch (cause) {
    case PlainCause::Off:
      return "speculation is turned off";
    case PlainCause::Never:
      return "the request asked for no speculation";
    case PlainCause::Ladder:
      return "the draft ladder gives no drafts to this many requests at once";
    case PlainCause::NoMatch:
      return "MTP is not in use, and lookup found nothing earlier in the text to continue";
    case PlainCause::NotPaying:
      return "drafts would have cost more time than they saved, at this load and acceptance";
    case PlainCause::Refused:
      return "the output constraint refused the drafts";
    case PlainCause::Ending:
      break;
  }
  return "the reply ended before a draft could help";
}

}  // namespace

void SpeculationTally::add_plain(PlainCause cause) {
  ++rounds_;
  ++plain_[static_cast<int>(cause)];
}

void SpeculationTally::add_drafted(int source, const spec::Tree& drafted, int accepted) {
  ++rounds_;
  by_source_[source].drafted += drafted.size;
  by_source_[source].accepted += accepted;
  for (const spec::Tree::Draft& draft : drafted.drafts()) ++by_position_[draft.depth].drafted;
  for (int depth = 0; depth < accepted; ++depth) ++by_position_[depth].accepted;
}

SpeculationReport SpeculationTally::report(std::span<const std::string> names) const {
  SpeculationReport report{.rounds = rounds_, .undraftable = undraftable_};
  for (const DraftCounts& counts : by_position_) {
    if (counts.drafted > 0) report.by_position.push_back(counts);
  }
  for (int source = 0; source < spec::kSources; ++source) {
    if (by_source_[source].drafted == 0) continue;
    report.by_drafter.emplace_back(names[source], by_source_[source]);
    report.total.drafted += by_source_[source].drafted;
    report.total.accepted += by_source_[source].accepted;
  }
  const int plain = std::accumulate(plain_.begin(), plain_.end(), 0);
  const auto commonest = static_cast<PlainCause>(std::ranges::max_element(plain_) - plain_.begin());
  if (plain == rounds_) {
    report.reason = explain(plain > 0 ? commonest : PlainCause::Ending);
  } else if (4 * plain > rounds_ && commonest != PlainCause::Ending) {
    report.reason = fmt::format("{} of {} rounds were plain: {}", plain, rounds_, explain(commonest));
  }
  return report;
}

}  // namespace outrider
