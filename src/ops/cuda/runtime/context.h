// What an operator needs to launch its kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>

#include "ops/cuda/runtime/card.h"
#include "ops/cuda/runtime/lookahead.h"
#include "ops/cuda/runtime/scratch.h"
#include "ops/cuda/runtime/step_data.h"

namespace outrider::ops::cuda {

// How a kernel of a tree step sits on the multiprocessors.
enum class Footprint : std::uint8_t {
  Any,
  Slight,  // fits beside two halves
  Half,    // one block on each, with at most half the registers, so that the next kernel can wait beside it
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  Footprint footprint = Footprint::Any;
};

class Context : public ScratchMemory {
 public:
  Card card;
  Lookahead lookahead;
  cudaStream_t stream = nullptr;
  StepSize size;
  const StepData* step = nullptr;            // on the device; a kernel may read it before wait_for_inputs()
  std::span<const BoundSequence> sequences;  // for prefill, whose launches are never recorded

  [[nodiscard]] bool is_prompt() const { return size.kind == StepKind::Prefill; }

  // The kernel must call wait_for_inputs() before it touches anything that an earlier kernel of the step uses.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

  // Idle blocks hold their multiprocessor's place, so that the next kernel does not crowd on it.
  [[nodiscard]] dim3 full_grid(int blocks) const {
    return {static_cast<unsigned>(std::max(blocks, card.multiprocessors))};
  }

  // The next kernel starts only when all earlier work has ended.
  void separate() {
    separated_ = true;
    follows_larger_half_ = false;
  }

 private:
  int prepare(const void* kernel);
  int spread(const Grid& grid, int static_bytes);
  void launch_untyped(const void* kernel, const Grid& grid, void* arguments);

  std::map<const void*, int> static_shared_bytes_;  // of each kernel launched so far
  bool follows_larger_half_ = false;
  bool separated_ = true;
};

}  // namespace outrider::ops::cuda
