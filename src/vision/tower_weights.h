// Where a tower's weights lie in their one block of memory. Each stage's lie together, so that they can be copied to a
// GPU when their turn comes: first the patch embedding, then a stage for each block, and last the merger.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "ops/device.h"
#include "vision/tower_files.h"

namespace outrider::vision {

struct StoredPart {
  PartShape shape;          // padded to what ops::Linear takes
  std::size_t weights = 0;  // both count from the start of the stage
  std::size_t bias = 0;
};

struct Stage {
  std::size_t start = 0;
  std::size_t bytes = 0;
  std::array<StoredPart, static_cast<int>(Part::MergerDown) + 1> parts{};

  const StoredPart& operator[](Part part) const { return parts[static_cast<int>(part)]; }
};

std::vector<Stage> lay_out_stages(const TowerConfig& config);
// `block` is from Device::allocate() or allocate_host().
void write_stages(const TowerFiles& files, const std::vector<Stage>& stages, ops::Device& device, std::byte* block,
                  bool on_host);

}  // namespace outrider::vision
