// Captures the launches of a step as a CUDA graph, which then serves every step of that size.
#pragma once

#include <functional>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

class Graph {
 public:
  // Calls `launches` twice; see Lookahead::rehearse().
  Graph(Context& context, const std::function<void()>& launches);

  void play(cudaStream_t stream) const;

 private:
  GraphExec graph_;
};

}  // namespace outrider::ops::cuda
