// What an operator needs to launch its kernels: the stream, the step, the card and scratch memory.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>

#include "ops/cuda/runtime/card.h"
#include "ops/cuda/runtime/lookahead.h"
#include "ops/cuda/runtime/scratch.h"
#include "ops/cuda/runtime/step_data.h"

namespace outrider::ops::cuda {

// How much of an SM a kernel of a tree step takes. With PDL that decides whether the next kernel can start beside it.
enum class Footprint : std::uint8_t {
  Any,
  Slight,  // it fits beside two halves
  Half,    // one block on each SM, with at most half the registers and shared memory
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  Footprint footprint = Footprint::Any;
};

// What primitives/host_wait.cuh needs.
struct HostWait {
  static constexpr std::uint64_t kNanoseconds = 1'500'000'000;  // Windows allows a kernel two seconds
  std::uint32_t* gave_up = nullptr;                             // on the host; null on a card without a watchdog
};

class Context : public ScratchMemory {
 public:
  Card card;
  HostWait host_wait;
  Lookahead lookahead;
  cudaStream_t stream = nullptr;
  StepSize size;
  const StepData* step = nullptr;        // on the device; a kernel may read it before pdl_wait()
  const BoundStep* host_step = nullptr;  // for prefill, which never runs as a CUDA graph
  std::function<void()> before_launch;   // see capture_graph()

  [[nodiscard]] bool is_prefill() const { return size.kind == StepKind::Prefill; }

  // The kernel must call pdl_wait() before it touches anything that an earlier kernel of the step uses.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

  // Pads a grid to one block for each SM. The idle blocks keep the next kernel's blocks from crowding on their SMs.
  [[nodiscard]] dim3 full_grid(int blocks) const { return {static_cast<unsigned>(std::max(blocks, card.sm_count))}; }

  // Launches the next kernel without PDL, so that it starts only when all earlier work has ended.
  void separate() {
    separated_ = true;
    follows_larger_half_ = false;
  }

  // A number, never 0, with which one kernel of a step can tell a later one through StepCounts that it has begun.
  std::uint32_t new_stamp() { return stamps_ = stamps_ % UINT32_MAX + 1; }

 private:
  int prepare(const void* kernel);
  int spread(const Grid& grid, int static_bytes);
  void launch_untyped(const void* kernel, const Grid& grid, void* arguments);

  std::map<const void*, int> static_shared_bytes_;  // of each kernel launched so far
  std::uint32_t stamps_ = 0;
  bool follows_larger_half_ = false;
  bool separated_ = true;
};

}  // namespace outrider::ops::cuda
