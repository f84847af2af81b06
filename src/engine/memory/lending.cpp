// Gives the pages that no conversation needs back to the weights that share their memory (ops/page_space.h).
#include <map>

#include "engine/memory/residency.h"

namespace outrider {
namespace {

// An idle conversation keeps its pages for so many rounds of others, about as long as it takes to repay moving it out
// and back. So a short request between two turns does not disturb it.
constexpr int kIdleRounds = 128;

}  // namespace

void Residency::lend_pages(std::span<RequestMemory* const> requests) {
  const std::optional<int> limit = pool_.size_after_lending();
  // A page to spare for each request keeps the weights from leaving again at once.
  const int wanted = pool_.in_requests() + static_cast<int>(requests.size());
  const int idle = pool_.available() - pool_.free();
  if (idle_rounds_ < kIdleRounds) {
    idle_rounds_ = limit && wanted <= *limit && wanted + idle > *limit ? idle_rounds_ + 1 : 0;
  } else if (!prefixes_.move_to_host()) {
    idle_rounds_ = 0;
  }
  // A copy under way knows its pages by their addresses.
  if (!limit || wanted + idle > *limit || copying()) return;

  const std::map<std::int32_t, std::int32_t> moved = pool_.vacate(*limit);
  for (const auto& [from, to] : moved) device_.copy(pool_.address(to), pool_.address(from), pool_.page_bytes());
  prefixes_.renumber(moved);
  for (RequestMemory* memory : requests) {
    bool changed = false;
    for (std::int32_t& page : memory->pages_) {
      if (page < *limit) continue;
      page = moved.at(page);
      changed = true;
    }
    if (changed) upload_pages(*memory, 0);
  }
  pool_.lend();
}

}  // namespace outrider
