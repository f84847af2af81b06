// How an engine has divided its memory.
#pragma once

#include <cstddef>
#include <string>

namespace outrider {

// Where the routed experts are, if they live in host memory. Otherwise it is all zero.
struct ExpertPlan {
  int count = 0;       // in all layers
  int kept = 0;        // on the GPU, while the KV cache is empty
  int least_kept = 0;  // while it is full
  std::size_t cache = 0;
  std::size_t on_host = 0;  // their copies, and the embedding
  std::size_t pinned = 0;   // of those
  std::size_t mapped = 0;   // experts that are read from a file as they are needed
  int cpu_threads = 0;      // that compute a share of the misses

  [[nodiscard]] double kept_share() const { return count > 0 ? static_cast<double>(kept) / count : 1; }
};

// The bytes of a dense model's large matrices, if they share a block with the KV cache. Otherwise they are all zero.
struct StreamingPlan {
  std::size_t block = 0;
  std::size_t least = 0;    // that cross the bus in every step, while the KV cache is empty
  std::size_t most = 0;     // while it is full
  std::size_t on_host = 0;  // their copies, and the embedding
  std::size_t pinned = 0;   // of those
};

// The vision tower's bytes. They are all zero if images are off.
struct TowerPlan {
  std::size_t held = 0;           // on the device
  std::size_t while_running = 0;  // taken there for each image, and left free in between
  std::size_t on_host = 0;
};

// The bytes of weights that decoding one token reads.
struct TokenReads {
  std::size_t dense = 0;
  std::size_t experts = 0;
};

// Upper limits, in bytes unless named otherwise. Host memory is taken on first use.
struct MemoryPlan {
  int context_tokens = 0;
  int max_requests = 0;
  int cache_tokens = 0;
  int device_snapshots = 0;
  int host_snapshots = 0;
  std::size_t driver = 0;
  std::size_t weights = 0;
  std::size_t scratch = 0;
  std::size_t cache = 0;
  std::size_t request_states = 0;
  std::size_t prefix_device = 0;
  std::size_t prefix_host = 0;  // for snapshots and pages
  ExpertPlan experts;
  StreamingPlan streaming;
  TokenReads token_reads;
  TowerPlan tower;
};

// One line for a user.
std::string describe(const MemoryPlan& plan);

}  // namespace outrider
