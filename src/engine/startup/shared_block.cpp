#include "engine/startup/shared_block.h"

#include <fmt/format.h>

#include "engine/memory/prefix_cache.h"
#include "engine/memory/request_memory.h"
#include "engine/startup/limit_notes.h"

namespace outrider {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;
constexpr std::size_t kWarmUpBytes = 32 * kMebibyte;   // for the programs and kernels that are still to be loaded
constexpr std::size_t kStagingBytes = 64 * kMebibyte;  // pinned, for pages and unpinned experts on their way
constexpr std::size_t kUnpinnedSnapshots = 2;          // on the GPU

// The GPU holds the page tables of pinned memory, at 8 bytes for 4 KiB. The rest of this share is for the warm-up.
constexpr Share kMappingShare{1, 320};
constexpr Share kSparingStateShare{1, 16};
constexpr Share kHostPrefixShare{1, 3};    // of what the weights leave
constexpr Share kLeastPrefixShare{1, 16};  // of all the host's memory
constexpr std::size_t kLeastPrefixBytes = 2048 * kMebibyte;

// Gives null if the driver refuses.
ops::Buffer try_to_pin(ops::Device& device, std::size_t bytes) {
  try {
    return device.allocate_host(bytes);
  } catch (const ops::CannotPin&) {
    return {nullptr, nullptr};
  }
}

std::size_t room_bytes(const MemoryFacts& facts) { return PrefixCache::kHostRooms * aligned(facts.snapshot); }

}  // namespace

int tokens_in(std::size_t bytes, const MemoryFacts& facts) {
  constexpr std::size_t kMostPages = 1 << 24;
  return static_cast<int>(std::min(bytes / facts.page, kMostPages)) * ops::kPageTokens;
}

EngineOptions sparing_options(const MemoryFacts& facts, EngineOptions options, const char* weights, int most_requests,
                              std::vector<std::string>& notes) {
  if (!options.max_requests) {
    options.max_requests = static_cast<int>(
        std::clamp<std::size_t>(kSparingStateShare.of(facts.available) / facts.state, 1, most_requests));
    notes.push_back(sparing_requests(weights, options.requests_at_once()));
  }
  options.prefix_device_bytes = options.prefix_device_bytes.value_or(0);
  return options;
}

std::size_t block_bytes(const MemoryFacts& facts, const EngineOptions& options, std::size_t all, std::size_t least,
                        std::size_t pinned) {
  if (const std::size_t needed = least_memory(facts, options); least + needed > all) {
    throw ops::OutOfMemory(fmt::format("one request needs {} beside the model, but {} has only {} left; see --ctx",
                                       format_bytes(needed), facts.device, format_bytes(less(all, least))));
  }
  const std::size_t block =
      less(all, memory_beside_cache(facts, options) + std::max(kWarmUpBytes, kMappingShare.of(pinned)));
  return std::min(block, options.shared_block_bytes.value_or(block));
}

bool can_pin_beside_weights(ops::Device& device, const MemoryFacts& facts, std::size_t bytes) {
  return try_to_pin(device, bytes + room_bytes(facts) + kStagingBytes) != nullptr;
}

ops::Buffer hold_rooms(ops::Device& device, const MemoryFacts& facts, EngineOptions& options,
                       std::vector<std::string>& notes) {
  if (options.prefix_device_bytes >= facts.snapshot || options.prefix_host_bytes == 0) return {nullptr, nullptr};
  ops::Buffer held = try_to_pin(device, room_bytes(facts) + kStagingBytes / 4);
  if (!held) {
    options.prefix_device_bytes = kUnpinnedSnapshots * facts.snapshot;
    notes.push_back(fmt::format("the prefix cache has {} on the GPU, since too little host memory can be pinned",
                                format_bytes(*options.prefix_device_bytes)));
  }
  return held;
}

void share_host_memory(const MemoryFacts& facts, std::size_t weights, EngineOptions& options) {
  const std::size_t least = std::min(kLeastPrefixShare.of(facts.host_total), kLeastPrefixBytes);
  const std::size_t usual = std::min(kHostPrefixShare.of(less(facts.host_free, weights)), kMostHostBytes);
  options.prefix_host_bytes = options.prefix_host_bytes.value_or(std::max(least, usual));
}

}  // namespace outrider
