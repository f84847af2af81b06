// Where the host has the routed experts that the GPU may lack. It takes the first of these that fits:
//
// 1. A copy of every expert, in the GPU's tiles.
// 2. No copy of the first experts of each layer, which the GPU then keeps for good, however seldom they are used.
// 3. The model's own file, which the system reads and caches as it sees fit.
// 4. For experts that the file does not hold as plain rows, the copies of 2 in a temporary file.
//
// Copies in memory are pinned a layer at a time, for as long as the driver allows.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ops/offload.h"
#include "ops/offload/expert_product.h"

namespace outrider::ops {

class HostCopies {
 public:
  // The GPU always has room for `least_kept` experts of each layer. `pin` may throw CannotPin.
  // The caller fills the copies. Throws OutOfMemory.
  HostCopies(std::span<const OffloadedLayer> layers, int least_kept, const ExpertBudget& budget,
             const std::function<Buffer(std::size_t)>& pin);

  [[nodiscard]] int for_good() const { return for_good_; }
  [[nodiscard]] ExpertLayout layout() const { return layout_; }
  // Only the experts from for_good() on are there.
  [[nodiscard]] const std::vector<FeedForward>& stacks() const { return stacks_; }
  [[nodiscard]] std::byte* address(std::size_t layer, int matrix, int expert) const;
  [[nodiscard]] bool is_pinned(std::size_t layer) const { return layer < pinned_layers_; }
  [[nodiscard]] bool all_pinned() const { return pinned_layers_ == stacks_.size(); }
  // If the model's file is mapped, reads up to `most` bytes of the experts that follow each layer's first `kept`.
  void read_missing(int kept, std::size_t most) const;
  // The file cache may have room only for what the GPU lacks. So a mapped expert is read before it leaves the GPU, and
  // is the first to leave the cache once it is there.
  void read(std::size_t layer, int expert) const;
  void let_go(std::size_t layer, int matrix, int expert) const;
  // With the fields that concern the host.
  [[nodiscard]] const KeptExperts& summary() const { return summary_; }

 private:
  void map_files(std::span<const OffloadedLayer> layers);
  void add_layer(FeedForward routed, std::byte* memory);
  [[nodiscard]] std::span<const std::byte> mapped(std::size_t layer, int matrix, int expert) const;

  int for_good_ = 0;
  ExpertLayout layout_ = ExpertLayout::Tiles;
  std::vector<FeedForward> stacks_;
  std::size_t pinned_layers_ = 0;
  std::vector<std::shared_ptr<std::byte[]>> memory_;
  KeptExperts summary_;
};

}  // namespace outrider::ops
