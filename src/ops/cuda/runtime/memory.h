// Allocates GPU memory and pinned host memory, within what the platform can really give.
#pragma once

#include <cstddef>
#include <optional>

#include "ops/device.h"

namespace outrider::ops::cuda {

// These hold for the whole process, as the driver's own limits do.
struct MemoryRules {
  // Registered memory has one address on the host and the GPU. Under WSL2 it has two.
  bool registers_in_place = true;
  // The driver would move an allocation that does not fit to the host, and report no error.
  bool pages_silently = false;
  // The card has no memory but the host's.
  bool integrated = false;
  // Pinning fails beyond this, as it does beyond the driver's own limit.
  std::optional<std::size_t> pinned_limit;
};

void set_memory_rules(const MemoryRules& rules);

// What is free on the current card.
MemoryInfo card_memory();

// See Device::allocate_host().
Buffer allocate_mapped(std::size_t bytes);
// Pinned memory if there is any left, and otherwise pageable memory, through which copies are slower.
Buffer allocate_for_copies(std::size_t bytes);

}  // namespace outrider::ops::cuda
