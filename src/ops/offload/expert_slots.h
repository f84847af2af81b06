// How the slots of cache_policy.h lie in the block of GPU memory that they share with KV cache pages.
//
//   | pages ->          | temporary: down, up, gate | row 2 | row 1 | row 0 |
//
// A row has one slot of every layer, so all layers keep the same number of experts. The temporary slots, which the
// layers share, hold all that one layer can miss in a step, and move with the last row. A kernel finds a matrix as in a
// whole stack, at the block's start + index * size. So within a row the matrices of one size lie together, from a
// multiple of that size.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/offload.h"

namespace outrider::ops {

struct LayerExperts {
  explicit LayerExperts(const FeedForward& routed, int choices = kMaxExperts);
  LayerExperts(int experts, const std::array<std::size_t, kExpertMatrices>& bytes, int choices = kMaxExperts)
      : count(experts), sizes(bytes), most_choices(choices) {}

  [[nodiscard]] std::size_t expert_bytes() const { return sizes[0] + sizes[1] + sizes[2]; }
  [[nodiscard]] int temporary_slots(int rows) const { return std::clamp(count - rows, 0, most_choices); }

  int count;
  std::array<std::size_t, kExpertMatrices> sizes;  // of one expert's matrices, in tiles
  int most_choices;                                // in one step
};

inline std::array<Matrix, kExpertMatrices> stacks_of(const FeedForward& routed) {
  return {routed.gate, routed.up, routed.down};
}

// What kernels know of one layer's slots.
struct LayerSlots {
  std::array<std::array<int, kMaxExperts>, kExpertMatrices> indices;  // by matrix and slot
  int kept;
};

class SlotRows {
 public:
  SlotRows(std::span<const LayerExperts> layers, std::size_t block_bytes);

  // So many rows keep every expert.
  static int all_rows(std::span<const LayerExperts> layers);
  // Enough for the rows and their temporary slots in a block of any size.
  static std::size_t bytes_for(std::span<const LayerExperts> layers, int rows);

  // The bytes at the block's start that the rows leave. It is negative if they do not fit.
  [[nodiscard]] std::int64_t room(int rows) const;
  // The most rows, up to `limit`, that leave `bytes`. It is at least one.
  [[nodiscard]] int rows_leaving(std::size_t bytes, int limit) const;
  [[nodiscard]] LayerSlots slots(std::size_t layer, int rows) const;

 private:
  std::vector<LayerExperts> layers_;
  std::vector<LayerSlots> own_;       // by layer, with all rows
  std::vector<std::int64_t> starts_;  // of the last row, for each number of rows
};

}  // namespace outrider::ops
