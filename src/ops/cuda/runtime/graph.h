// Captures the launches of a step as a CUDA graph, which then serves every step of that size.
#pragma once

#include <functional>
#include <vector>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

// The GPU waits while the host launches a graph, and longer for a longer one. So a long step has a short graph first,
// which runs while the rest is launched.
using StepGraph = std::vector<GraphExec>;

// Calls `launches` twice; see Lookahead::rehearse().
StepGraph capture_graph(Context& context, const std::function<void()>& launches);
void launch_graph(const Context& context, const StepGraph& graph);

}  // namespace outrider::ops::cuda
