// What the memory plans of offloaded experts and of streamed matrices have in common. In both, weights get all the
// GPU's memory that nothing else needs at once, and give way to the KV cache. See ops/page_space.h.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "engine/startup/memory_plan.h"
#include "ops/device.h"

namespace outrider {

inline constexpr std::size_t kHostHeadroom = std::size_t{1536} << 20;  // for requests, the prefix cache and the system

constexpr std::size_t less(std::size_t a, std::size_t b) { return a - std::min(a, b); }

int tokens_in(std::size_t bytes, const MemoryFacts& facts);

// Smaller defaults for the memory that `weights` cannot share. Adds a note saying so.
EngineOptions sparing_options(const MemoryFacts& facts, EngineOptions options, const char* weights, int most_requests,
                              std::vector<std::string>& notes);

// The block's bytes, out of `all` for it and the requests' states. The weights need `least` of it, and may pin
// `pinned` bytes of host memory. Throws ops::OutOfMemory if not even one request fits.
std::size_t block_bytes(const MemoryFacts& facts, const EngineOptions& options, std::size_t all, std::size_t least,
                        std::size_t pinned);

// Whether so much can be pinned, beside what the prefix cache and the copies of weights will pin at least.
bool can_pin_beside_weights(ops::Device& device, const MemoryFacts& facts, std::size_t bytes);
// Holds the pinned memory that the prefix cache will want, or else moves its rooms to the GPU.
ops::Buffer hold_rooms(ops::Device& device, const MemoryFacts& facts, EngineOptions& options,
                       std::vector<std::string>& notes);
// Gives the prefix cache its share of the host memory that `weights` bytes leave.
void share_host_memory(const MemoryFacts& facts, std::size_t weights, EngineOptions& options);

}  // namespace outrider
