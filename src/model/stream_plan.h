// Which of a dense model's matrices cross the bus in every step, and where the others lie in the block that they share
// with the KV cache. The block holds pages from its start, then two buffers for arriving matrices, then the resident
// ones. A resident matrix never moves.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace outrider {

class StreamPlan {
 public:
  struct Entry {
    int layer = 0;
    std::size_t bytes = 0;  // a multiple of 256
  };

  // The matrices before `streamed` are streamed.
  struct Level {
    int streamed = 0;
    std::size_t streamed_bytes = 0;
    std::size_t buffer_bytes = 0;  // the most that one layer streams
    std::size_t held = 0;          // of the block, by the resident matrices and the buffers
  };

  StreamPlan() = default;
  // The matrices give way in this order.
  explicit StreamPlan(std::span<const Entry> matrices);

  // Each holds less than the one before. The first streams nothing.
  [[nodiscard]] const std::vector<Level>& levels() const { return levels_; }
  // Gives the index of the first level that holds at most `bytes`, or else of the last.
  [[nodiscard]] int first_within(std::size_t bytes) const;
  [[nodiscard]] std::size_t largest_matrix() const { return largest_; }

 private:
  std::size_t largest_ = 0;
  std::vector<Level> levels_;
};

// An order of `count` layers in which any first few lie evenly among the others, so that copies and products overlap.
std::vector<int> spread_layers(int count);

}  // namespace outrider
