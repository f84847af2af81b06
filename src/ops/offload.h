// Offload: how a GPU runs a model that is larger than its memory. ops/offload/ has its host logic.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/device.h"

namespace outrider::ops {

// How often tree steps needed an expert, by where it was. An expert counts once in a step, however many rows chose it.
struct ExpertTraffic {
  std::int64_t hits = 0;
  std::int64_t misses = 0;
  std::int64_t on_cpu = 0;  // of the misses
};

struct KeptExperts {
  int count = 0;  // of all layers together
  std::size_t bytes = 0;
  int cpu_layers = 0;  // whose weights the CPU can take
};

// Routed experts stay in host memory. The GPU keeps copies of the most used ones, and fetches the others when a step
// chooses them, or has the CPU compute them meanwhile. Where an expert is changes no bit of any result.
class Offload {
 public:
  Offload() = default;
  Offload(const Offload&) = delete;
  Offload& operator=(const Offload&) = delete;
  virtual ~Offload() = default;

  // Call this once for each layer whose experts have been written to memory from Device::allocate_host(), in the order
  // in which the layers run. keep_experts() must follow.
  virtual void add_experts(const Matrix& router, const FeedForward& routed) = 0;
  // Keeps as many experts as fit in `bytes`. Whatever the limit, it takes room for one whole layer.
  // With no `cpu_threads` every miss crosses the bus. CUDA graphs are captured anew afterwards.
  virtual KeptExperts keep_experts(std::size_t bytes, int cpu_threads) = 0;
  // Totals since keep_experts(). A step that is still running may be counted in part.
  [[nodiscard]] virtual ExpertTraffic traffic() const = 0;
};

}  // namespace outrider::ops
