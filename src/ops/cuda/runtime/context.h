// What an operator needs to launch its kernels.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "ops/cuda/runtime/handles.h"
#include "ops/cuda/runtime/step_data.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

// Each holds one format, so that padding that a kernel reads but never wrote is always a finite number.
enum class Scratch : std::uint8_t {
  HeadInput,
  Scores,
  ScoreParts,
  Queries,
  SplitValues,
  SplitWeights,
  DeltaChunks,
  RouterLogits,
  Chosen,
  InputQuants,
  InputScales,
  HiddenQuants,
  Hidden,
  SharedHidden,
  ExpertResults,
  Assignments,
  ScoreLeaders,
  Candidates,
  StagedRows,
  RowScales,
};

struct Card {
  int multiprocessors = 0;
  int set_aside = 0;     // more of them, which run the prefetch kernel of cache_plan.h
  int cache_bytes = 0;   // of L2
  int shared_bytes = 0;  // the most that one block may have
  // A multiprocessor that asks for a KB no more often leaves the memory room to answer other loads quickly.
  int cycles_per_kilobyte = 0;
  bool overlaps_kernels = false;  // a kernel may start before the one before it has ended
  bool has_warpgroups = false;
  bool has_bulk_copies = false;
  bool always_wide = false;

  // A little under half of a multiprocessor's shared memory; see Context::spread().
  [[nodiscard]] int half_shared_bytes() const { return (shared_bytes - (3 << 10)) / 2; }
};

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

// The first two matrices of a launch.
using MainWeights = std::array<Tiles, 2>;

class Context {
 public:
  Card card;
  cudaStream_t stream = nullptr;
  StepSize size;
  const StepData* step = nullptr;            // on the device; a kernel may read it before wait_for_inputs()
  std::span<const BoundSequence> sequences;  // for prefill, whose launches are never recorded

  [[nodiscard]] bool is_prompt() const { return size.kind == StepKind::Prefill; }

  template <class T>
  T* scratch(Scratch use, std::size_t count) {
    return reinterpret_cast<T*>(scratch_bytes(use, count * sizeof(T)));
  }

  Operand scratch_operand(Scratch use, std::size_t rows, int width) {
    return {.data = scratch_bytes(use, 2 * rows * operand_stride(width)), .width = width};
  }

  // The kernel must call wait_for_inputs() before it touches anything that an earlier kernel of the step uses.
  template <class Arguments>
  void launch(void (*kernel)(Arguments), const Grid& grid, Arguments arguments) {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, &arguments);
  }

  // Idle blocks hold their multiprocessor's place, so that the next kernel does not crowd on it.
  [[nodiscard]] dim3 full_grid(int blocks) const {
    return {static_cast<unsigned>(std::max(blocks, card.multiprocessors))};
  }

  // Goes through a step without launching anything, to learn the order of its weights for the next pass.
  void rehearse(const std::function<void()>& launches);
  // Called once by each launch of dense products. Without a rehearsal, and after the last, the matrices are empty.
  MainWeights weights_after(const MainWeights& own);
  // Those of the next such launch.
  [[nodiscard]] MainWeights next_weights() const {
    return rehearsing_ || upcoming_.empty() ? MainWeights{} : upcoming_.front();
  }

  // The next kernel starts only when all earlier work has ended.
  void separate() {
    separated_ = true;
    follows_larger_half_ = false;
  }

 private:
  std::byte* scratch_bytes(Scratch use, std::size_t bytes);
  int prepare(const void* kernel);
  int spread(const Grid& grid, int static_bytes);
  void launch_untyped(const void* kernel, const Grid& grid, void* arguments);

  std::map<Scratch, std::pair<std::byte*, std::size_t>> scratch_;
  std::vector<Buffer> buffers_;                     // outgrown ones too: recorded graphs still use them
  std::map<const void*, int> static_shared_bytes_;  // of each kernel launched so far
  std::deque<MainWeights> upcoming_;
  bool rehearsing_ = false;
  bool follows_larger_half_ = false;
  bool separated_ = true;
};

}  // namespace outrider::ops::cuda
