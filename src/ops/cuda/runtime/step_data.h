// A step as kernels read it. It stays at one address, so a CUDA graph serves every step of its size.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ops/cuda/attention/tree_plan.h"
#include "ops/step.h"
#include "ops/sum_order.h"

namespace outrider::ops::cuda {

inline constexpr int kChainRows = 8;

struct alignas(16) RowData {
  const float* hidden_in;
  float* hidden_out;
  const std::int32_t* token_in;
  const float* embedding;
  std::array<std::int32_t, 3> rope_offsets;
  std::int32_t token;
  std::int32_t position;
  std::int16_t sequence;
  std::int16_t draw;  // or -1
  // In a tree step: the parent, its parent and the one before. -1, -2 and -3 are the last tokens before the tree.
  std::array<std::int8_t, 3> earlier;
};

// Neighbouring rows that share one reading of some splits of the cache. Either each continues the one before, or the
// splits have only pages from before the tree, which all its rows see alike.
struct alignas(16) Chain {
  std::int16_t first_row;
  std::int16_t row_count;
  std::int32_t sequence;
  std::int32_t first_split;                     // counted over all chains
  std::int32_t first_page;                      // of that split; the next ones wrap round at kAttentionSplits
  std::array<std::uint8_t, kMaxTreeRows> path;  // the row at each depth
};

struct alignas(16) StepCounts {
  std::byte* cache;
  Drawn* drawn;  // in host memory
  std::int32_t rows;
  std::int32_t sequences;
  std::int32_t draws;
  std::int32_t chains;
  std::int32_t splits;
  std::uint32_t stamp;  // 0 as the step starts; see Context::new_stamp()
};

struct StepData {
  StepCounts counts;
  alignas(16) std::array<BoundSequence, kMaxStepSequences> sequences;
  alignas(16) std::array<BoundDraw, kMaxStepRows> draws;
  std::array<Chain, kMaxStepRows> chains;
  std::array<RowData, kMaxPrefillRows> rows;
  TreePlan plan;
};

// What launches are sized for. A tree step may fill less.
struct StepSize {
  StepKind kind = StepKind::Tree;
  int rows = 0;
  int sequences = 0;
  int draws = 0;

  auto operator<=>(const StepSize&) const = default;
};

StepSize describe_step(const BoundStep& step, StepData& data);

}  // namespace outrider::ops::cuda
