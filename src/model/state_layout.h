// Each layer declares what it keeps between steps. The sizes of a KV page, of a request's state and of a snapshot
// follow from that, and so does what is moved when a tree's accepted path is committed.
#pragma once

#include <cstddef>
#include <vector>

#include "ops/keep_paths.h"
#include "ops/sparse_attention.h"

namespace outrider {

// Byte counts, or offsets, in each of the three places.
struct StateBytes {
  std::size_t page = 0;     // in every page of kPageTokens tokens
  std::size_t state = 0;    // in StepSequence::state, which snapshots hold
  std::size_t pending = 0;  // in StepSequence::pending, which lasts from one tree step to the next
};

struct LayerState {
  StateBytes bytes;
  std::vector<ops::Strips> committed;  // the parts of its page bytes that move with a token; offsets count from them
};

LayerState kv_cache_state(const ops::AttentionShape& shape, ops::CacheType type);
LayerState indexer_state(const ops::IndexerShape& shape);

class StateLayout {
 public:
  // Gives the layer's offsets.
  StateBytes add(const LayerState& layer);

  [[nodiscard]] const StateBytes& bytes() const { return bytes_; }
  // Gives the operator with the page's layout filled in, and no paths.
  [[nodiscard]] const ops::KeepPaths& path_keeper() const { return keeper_; }
  [[nodiscard]] int pending_layers() const { return pending_layers_; }

 private:
  void commit(const ops::Strips& own);

  StateBytes bytes_;
  int pending_layers_ = 0;
  ops::KeepPaths keeper_;
};

}  // namespace outrider
