// The cards that a test program can stand in for with --as-card, and that the launch plans are swept over.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "ops/cuda/stand_in.h"

namespace outrider {

struct NamedCard {
  std::string_view name;
  ops::StandIn stand_in;
};

// The pinning limit is at the low end of what users of WSL2 report.
inline constexpr auto kCards = std::to_array<NamedCard>({
    {"rtx3060", {.sm_count = 28, .l2_bytes = 2304 << 10, .shared_bytes = 99 << 10, .display = true}},
    {"rtx3090", {.sm_count = 82, .l2_bytes = 6 << 20, .shared_bytes = 99 << 10, .display = true}},
    {"rtx4060ti-wsl2",
     {.sm_count = 34,
      .l2_bytes = 32 << 20,
      .shared_bytes = 99 << 10,
      .display = true,
      .wsl = true,
      .pinned_limit = 1 << 30}},
    {"rtx5090",
     {.sm_count = 170, .l2_bytes = 96 << 20, .shared_bytes = 99 << 10, .capability_9 = true, .display = true}},
    {"a100", {.sm_count = 108, .l2_bytes = 40 << 20, .shared_bytes = 163 << 10}},
    {"gb10",
     {.sm_count = 48, .l2_bytes = 24 << 20, .shared_bytes = 99 << 10, .capability_9 = true, .integrated = true}},
});

// Changes what the GPUs that are opened during one test stand in for.
class ScopedStandIn {
 public:
  ScopedStandIn() = default;
  ScopedStandIn(const ScopedStandIn&) = delete;
  ScopedStandIn& operator=(const ScopedStandIn&) = delete;
  ~ScopedStandIn() { ops::stand_in = before_; }

  ops::StandIn* operator->() { return &card_; }

 private:
  std::optional<ops::StandIn> before_ = ops::stand_in;
  ops::StandIn& card_ = ops::stand_in.emplace(before_.value_or(ops::StandIn{}));
};

}  // namespace outrider
