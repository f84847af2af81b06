// How a kernel waits for the host, which may be stopped or swapped out for any length of time.
#pragma once

#include <climits>

#include "ops/cuda/primitives/instructions.cuh"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

// One thread polls until is_ready(), and gets the number of polls that failed. Under a watchdog it ends the process's
// work on the GPU before the watchdog resets the display, and leaves the cause for the host to report.
OUTRIDER_DEVICE int wait_for_host(const HostWait& wait, auto&& is_ready) {
  int polls = 0;
  const std::uint64_t start = ptx::get_sreg_globaltimer();
  // The clock is read first, so that time spent on other programs' kernels cannot end a wait that is over.
  for (std::uint64_t now = start; !is_ready(); now = ptx::get_sreg_globaltimer()) {
    polls = min(polls + 1, INT_MAX - 1);
    if (wait.gave_up != nullptr && now - start > HostWait::kNanoseconds) {
      *static_cast<volatile std::uint32_t*>(wait.gave_up) = 1;
      __threadfence_system();
      __trap();
    }
  }
  return polls;
}

}  // namespace outrider::ops::cuda
