#pragma once

#include <cstddef>

#include "engine/options.h"
#include "model/model.h"

namespace outrider {

// The other ranks, as a LoadedModel that holds one rank's share meets them. Every rank calls these once, in this order.
class Peers {
 public:
  Peers() = default;
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  virtual ~Peers() = default;

  // Gives the free memory that is this rank's, and takes what the collectives hold off the limits in `options`.
  virtual std::size_t connect(ops::Device& device, EngineOptions& options) = 0;
  // Chooses this rank's shard.
  virtual void divide(const Checkpoint& checkpoint, ops::Device& device, std::size_t available, ModelOptions& model,
                      EngineOptions& options) = 0;
  // Lowers the limits of a step to those of the tightest rank, and gives ModelSizes::loaded for them.
  virtual std::size_t agree(const Checkpoint& checkpoint, ops::Device& device, ModelOptions& model) = 0;
};

}  // namespace outrider
