// The GPU memory that operators use between their kernels. Each buffer grows to the largest size asked of it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "ops/cuda/runtime/handles.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

// Each buffer holds one number format, so padding that a kernel reads but never wrote is always finite.
// clang-format off
enum class Scratch : std::uint8_t {
  HeadInput, Scores, ScoreParts, ScoreLeaders, Candidates,
  IndexQueries, BlockScores, ChosenBlocks, KeyMasks, SparseSplits,
  Queries, SplitValues, SplitWeights, DeltaChunks, StagedRows, RowScales,
  RouterLogits, Chosen, Assignments, InputQuants, InputScales, HiddenQuants, Hidden, SharedHidden, ExpertResults,
  StreamHalves, StreamFloats, StreamScales, StreamHidden,
  Exchanged, Gathered, GatheredQuants,
  AttentionTickets,
};
// clang-format on

class ScratchMemory {
 public:
  template <class T>
  T* scratch(Scratch use, std::size_t count) {
    std::span<std::byte>& memory = current_[use];
    if (const std::size_t bytes = count * sizeof(T); bytes > memory.size()) {
      memory = {buffers_.emplace_back(allocate_zeroed(bytes)).get(), bytes};
    }
    return reinterpret_cast<T*>(memory.data());
  }

  Operand scratch_operand(Scratch use, std::size_t rows, int width) {
    return {.data = scratch<std::byte>(use, 2 * rows * operand_stride(width)), .width = width};
  }

 private:
  std::map<Scratch, std::span<std::byte>> current_;
  std::vector<Buffer> buffers_;  // outgrown ones stay, since CUDA graphs still point at them
};

}  // namespace outrider::ops::cuda
