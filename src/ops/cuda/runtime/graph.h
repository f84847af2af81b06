// Captures the launches of a step as a CUDA graph, which then serves every step of that size.
#pragma once

#include <functional>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

// Calls `launches` twice; see Lookahead::rehearse().
GraphExec capture_graph(Context& context, const std::function<void()>& launches);

}  // namespace outrider::ops::cuda
