#pragma once

#include "model/arena.h"
#include "model/shard.h"

namespace outrider {

// Looks a step's tokens up in an embedding that ranks share by vocabulary. Each rank embeds its own tokens in a small
// step of its own, and sends their rows to all. The step proper then takes them as it would an image's rows.
class SharedLookup {
 public:
  SharedLookup(const ops::Matrix& table, const Shard& shard, int max_rows, Arena& arena);

  // Gives every row of the step an embedding, which lasts until the next call.
  void embed(ops::BoundStep& step);

 private:
  ops::Device& device_;
  ops::Matrix table_;
  Shard shard_;
  ops::Residual rows_;  // by rank; Embed also norms them, which nothing reads
  ops::BoundStep own_{.kind = ops::StepKind::Prefill};
};

}  // namespace outrider
