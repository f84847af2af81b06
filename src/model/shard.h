// One rank's share of a model. docs/architecture/ranks.md says how each split keeps the bits of one device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>

namespace outrider {
namespace ops {
class Collectives;
class Device;
}  // namespace ops

class Checkpoint;
struct ModelConfig;
struct ModelOptions;
struct ModelSizes;

enum class Split : std::uint8_t {
  Layers,   // a step passes through ranks 1, 2 and so on, and ends on rank 0, which alone draws and drafts
  Tensors,  // every rank has a part of each layer's heads and rows, and of the vocabulary
  Experts,  // likewise, but routed experts stay whole, and each rank has some
};

struct Shard {
  Split split = Split::Layers;
  int rank = 0;
  int ranks = 1;
  int first_layer = 0;
  int end_layer = std::numeric_limits<int>::max();
  ops::Collectives* collectives = nullptr;  // null while a model is only measured; it must outlive the model

  [[nodiscard]] bool cuts_tensors() const { return ranks > 1 && split != Split::Layers; }
  [[nodiscard]] bool cuts_layers() const { return ranks > 1 && split == Split::Layers; }
  [[nodiscard]] bool embeds() const { return first_layer == 0; }
  // Whether it has the LM head and the drafters, or its part of them.
  [[nodiscard]] bool draws() const { return rank == 0 || !cuts_layers(); }
};

// Every rank gets the same plan from the same options and `free_bytes`, which has an entry for each rank. Layers are
// dealt out in proportion to those. Throws std::invalid_argument, with the counts that would work, if the model's
// shapes do not allow the split.
Shard plan_shard(const Checkpoint& checkpoint, ops::Device& device, const ModelOptions& options, Split split, int rank,
                 std::span<const std::size_t> free_bytes);

// One line for a user: what the rank holds, and what of that other ranks hold too.
std::string describe(const Shard& shard, const ModelConfig& config, const ModelSizes& sizes);

}  // namespace outrider
