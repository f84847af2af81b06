// A seam for tests, by which one card stands in for another. docs/architecture/testing.md says what that proves.
#pragma once

#include <cstddef>
#include <optional>

namespace outrider::ops {

struct StandIn {
  int sm_count = 0;  // 0 keeps the card's own size and instructions
  int l2_bytes = 0;
  int shared_bytes = 0;
  bool capability_9 = false;  // PDL and TMA; no card but Hopper has WGMMA
  bool display = false;       // with its watchdog
  bool wsl = false;
  std::optional<std::size_t> pinned_limit;
  bool integrated = false;  // the card's memory counts as the host's
};

// It holds for every GPU that the process opens from then on. Only test programs set it.
inline std::optional<StandIn> stand_in;

}  // namespace outrider::ops
