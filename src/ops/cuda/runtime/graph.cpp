#include "ops/cuda/runtime/graph.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kLongStep = 400;  // launches; in a shorter step the cut costs as much as it saves
constexpr int kFirstLaunches = 40;

void begin_capture(Context& context) {
  check(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeRelaxed));
  context.separate();
}

GraphExec end_capture(const Context& context) {
  cudaGraph_t captured = nullptr;
  check(cudaStreamEndCapture(context.stream, &captured));
  const CapturedGraph graph(captured);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()));
  return GraphExec(executable);
}

}  // namespace

StepGraph capture_graph(Context& context, const std::function<void()>& launches) {
  StepGraph parts;
  int rehearsed = 0;
  int captured = 0;
  bool capturing = false;
  context.before_launch = [&] {
    if (!capturing) {
      ++rehearsed;
    } else if (++captured == kFirstLaunches && rehearsed >= kLongStep) {
      parts.push_back(end_capture(context));
      begin_capture(context);
    }
  };
  try {
    context.lookahead.rehearse(launches);
    begin_capture(context);
    capturing = true;
    launches();
  } catch (...) {
    context.before_launch = nullptr;
    cudaGraph_t unfinished = nullptr;
    if (capturing) cudaStreamEndCapture(context.stream, &unfinished);
    const CapturedGraph discarded(unfinished);
    throw;
  }
  context.before_launch = nullptr;
  parts.push_back(end_capture(context));
  return parts;
}

void launch_graph(const Context& context, const StepGraph& graph) {
  for (const GraphExec& part : graph) check(cudaGraphLaunch(part.get(), context.stream));
}

}  // namespace outrider::ops::cuda
