#include "ops/cuda/runtime/graph.h"

namespace outrider::ops::cuda {

GraphExec capture_graph(Context& context, const std::function<void()>& launches) {
  context.lookahead.rehearse(launches);
  check(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeRelaxed));
  cudaGraph_t captured = nullptr;
  try {
    launches();
  } catch (...) {
    cudaStreamEndCapture(context.stream, &captured);
    const CapturedGraph discarded(captured);
    throw;
  }
  check(cudaStreamEndCapture(context.stream, &captured));
  const CapturedGraph graph(captured);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()));
  return GraphExec(executable);
}

}  // namespace outrider::ops::cuda
