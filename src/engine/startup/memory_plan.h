#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "engine/memory/plan.h"
#include "engine/options.h"

namespace outrider {

struct Share {
  std::size_t parts;
  std::size_t in;

  [[nodiscard]] constexpr std::size_t of(std::size_t bytes) const { return bytes / in * parts; }
};
// The states of further requests take this much of what the first one leaves. The rest is for their KV cache.
inline constexpr Share kStateShare{3, 4};
// The default context takes this much of the memory. The rest is for other requests and the prefix cache, or experts.
inline constexpr Share kContextShare{3, 4};
inline constexpr int kShortContext = 512;
inline constexpr std::size_t kMostHostBytes = std::size_t{32} << 30;  // for the prefix cache, by default

// What there is to divide, and what things cost, in bytes.
struct MemoryFacts {
  std::string device;
  bool own_memory = false;    // the device does not share the host's
  std::size_t available = 0;  // on the device, with the weights and scratch in place
  std::size_t host_total = 0;
  std::size_t host_free = 0;  // before experts are loaded
  std::size_t driver = 0;
  std::size_t weights = 0;
  std::size_t scratch = 0;
  std::size_t page = 0;
  std::size_t state = 0;    // of one request
  std::size_t pending = 0;  // the part of it that requests beyond kUsualRequests share
  std::size_t snapshot = 0;
  int model_context = 0;
  int most_requests = kMaxRequests;  // that the model's buffers were sized for
  ExpertPlan experts;
  StreamingPlan streaming;
  TokenReads token_reads;
  TowerPlan tower;  // not part of `available`

  // These are of either kind of weights that give way to the KV cache.
  [[nodiscard]] std::size_t shared_block() const { return experts.cache + streaming.block; }
  [[nodiscard]] std::size_t weights_on_host() const { return experts.on_host + streaming.on_host; }
};

// Beside the weights, for one request with the context that was asked for, or else a short one.
std::size_t least_memory(const MemoryFacts& facts, const EngineOptions& options);
// What plan_memory() needs to grant the requests and snapshots that the options give, and then the KV cache too.
std::size_t memory_beside_cache(const MemoryFacts& facts, const EngineOptions& options);
std::size_t asked_memory(const MemoryFacts& facts, const EngineOptions& options);
// How many requests may run at once, if `room` is left beside the first one for the others' states and KV cache.
int requests_within(const MemoryFacts& facts, const EngineOptions& options, std::size_t room);
// Why a model is refused, and what would fit. Here `available` has yet to hold the weights and scratch.
std::string explain_refusal(const MemoryFacts& facts, const EngineOptions& options);
// Throws ops::OutOfMemory saying what does not fit. Adds a note for whatever ends up smaller than asked, or off.
MemoryPlan plan_memory(const MemoryFacts& facts, const EngineOptions& options, std::vector<std::string>& notes);

std::string format_bytes(std::size_t bytes);

}  // namespace outrider
