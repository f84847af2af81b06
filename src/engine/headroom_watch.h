// Notices when other programs have taken the memory that the plan left free on a card with a display. Windows then
// moves allocations to host memory without any error, and decoding becomes several times slower.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>

#include "ops/device.h"

namespace outrider {

class HeadroomWatch {
 public:
  using Clock = std::chrono::steady_clock;

  // Gives a warning, once for each time that the memory runs out. It asks the driver only every few seconds.
  std::optional<std::string> look(const ops::Device& device, Clock::time_point now = Clock::now()) {
    constexpr std::size_t kLeastFree = std::size_t{64} << 20;
    constexpr std::chrono::seconds kPeriod{5};
    if (now < next_look_) return std::nullopt;
    ops::MemoryInfo memory;
    try {
      memory = device.memory();
    } catch (const std::runtime_error&) {
      return std::nullopt;  // the next step reports a lost device
    }
    next_look_ = memory.display > 0 ? now + kPeriod : Clock::time_point::max();
    const bool was_short = is_short_;
    is_short_ = memory.display > 0 && memory.free < kLeastFree;
    if (was_short || !is_short_) return std::nullopt;
    return fmt::format(
        "other programs have filled the memory of the {}; under WSL2 decoding is then several times slower. "
        "Close them, or start again with a lower --gpu-memory",
        device.name());
  }

 private:
  Clock::time_point next_look_;
  bool is_short_ = false;
};

}  // namespace outrider
