// Chooses, from timings, up to how many rows the expert kernels should run at half occupancy. It knows no device.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "ops/schedules.h"

namespace outrider::cli {

// In turn: all rows choose the same experts, they choose by a Zipf law, or they choose uniformly.
enum class Routing : std::uint8_t { Concentrated, Skewed, Independent };
inline constexpr std::array kRoutings{Routing::Concentrated, Routing::Skewed, Routing::Independent};

// The seconds that one operator takes by default, and with the other variant of each of its two kernels.
struct ExpertTiming {
  int rows = 0;  // a power of two
  Routing routing = Routing::Concentrated;
  double bytes = 0;  // of the weights that it must read
  double usual = 0;
  double control = 0;  // the same arm again, which shows the noise
  double other_gate_up = 0;
  double other_down = 0;
};

// Moves each crossover for as long as the other schedule gains under some routing and loses under none.
ops::Crossovers choose_crossovers(std::span<const ExpertTiming> timings);

}  // namespace outrider::cli
