// Offload: how a GPU runs a model that is larger than its memory. ops/offload/ has its host logic.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "ops/device.h"
#include "ops/page_space.h"

namespace outrider::ops {

inline constexpr int kExpertMatrices = 3;  // gate, up and down

// How often tree steps needed an expert, by where it was. An expert counts once in a step, however many rows chose it.
// Nothing is counted while the GPU has all the experts.
struct ExpertTraffic {
  std::int64_t hits = 0;
  std::int64_t misses = 0;
  std::int64_t on_cpu = 0;  // of the misses
};

// One of a layer's stacks of matrices, as files store them. Each piece has whole matrices.
struct StoredExperts {
  std::vector<MatrixData> pieces;
  std::shared_ptr<const void> owner;  // of their bytes, if need be
};

struct OffloadedLayer {
  Matrix router;       // on the device; it identifies the layer
  FeedForward routed;  // with null data, here and in the Experts operator
  std::function<StoredExperts(int matrix)> read;
  // Where each stack lies in one piece of a mapped file that outlives the steps, or null.
  std::array<const std::byte*, kExpertMatrices> mapped{};
  int most_choices = kMaxExperts;  // of experts, by all the rows of one step
};

// Bytes of GPU memory.
struct ExpertSizes {
  std::size_t held = 0;  // now, and given up by keep_experts()
  std::size_t least = 0;
  std::size_t most = 0;  // for all the experts
};

struct ExpertBudget {
  static constexpr std::size_t kAny = std::numeric_limits<std::size_t>::max() / 2;

  std::size_t block = 0;      // on the GPU, for experts and pages. It is raised to hold `pages` and ExpertSizes::least
  std::size_t pages = 0;      // the most that pages will take of it
  std::size_t cached = kAny;  // the most that experts may take of it
  std::size_t ample_host =
      kAny;  // copies in host memory beyond this are avoided, by keeping experts on the GPU for good
  std::size_t most_host = kAny;  // beyond this, there are no copies
  std::size_t most_pinned = kAny;
  std::size_t file_cache = 0;          // so much of a mapped file is read ahead
  std::filesystem::path spill_folder;  // takes the experts that can be neither copied nor mapped
  int cpu_threads = 0;                 // that compute misses; with none, every miss crosses the bus
  int copy_threads = 1;                // that bring unpinned experts to the bus
};

// The counts are of all layers together.
struct KeptExperts {
  int count = 0;
  int least = 0;     // beside the most pages
  int for_good = 0;  // of those; they have no copy on the host
  std::size_t block = 0;
  std::size_t copied = 0;  // bytes of host memory
  std::size_t pinned = 0;  // of those
  std::size_t mapped = 0;  // bytes of a file
  bool spilled = false;    // that file is a temporary one
  int cpu_layers = 0;      // whose weights the CPU can take
};

// The GPU keeps as many routed experts as KV cache pages leave room for, and prefers the most used. It fetches the
// others from the host when a step chooses them, or has the CPU compute them meanwhile. Where an expert is changes no
// bit of any result.
class Offload {
 public:
  Offload() = default;
  Offload(const Offload&) = delete;
  Offload& operator=(const Offload&) = delete;
  virtual ~Offload() = default;

  // Call this once for each layer, in the order in which they run. Until keep_experts(), their routed weights count as
  // zeros, so that steps can show how much memory is left for them.
  virtual void add_experts(OffloadedLayer layer) = 0;
  [[nodiscard]] virtual ExpertSizes expert_sizes() const = 0;
  // Reads the experts. It pins as many layers' copies as the driver allows. Throws OutOfMemory or FileError.
  virtual KeptExperts keep_experts(const ExpertBudget& budget) = 0;
  // The block that keep_experts() allocated, or null.
  virtual PageSpace* page_space() = 0;
  [[nodiscard]] virtual int kept_experts() const = 0;
  // Totals since keep_experts(). A step that is still running may be counted in part.
  [[nodiscard]] virtual ExpertTraffic traffic() const = 0;
};

}  // namespace outrider::ops
