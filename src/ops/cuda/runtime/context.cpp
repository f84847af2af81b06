// Launches kernels with PDL, and sizes their shared memory so that consecutive kernels share the SMs evenly.
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

// Sets a kernel's attributes at its first launch. Returns its static shared memory.
int Context::prepare(const void* kernel) {
  if (const auto known = static_shared_bytes_.find(kernel); known != static_shared_bytes_.end()) return known->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  const int bytes = static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, card.shared_bytes - bytes));
  // Two kernels can share an SM only if they divide it alike between L1 and shared memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  return static_shared_bytes_[kernel] = bytes;
}

// Returns the dynamic shared memory to ask for. Left alone, the card often puts two blocks of one kernel on one SM and
// none on another, and the kernel takes twice as long. So every other kernel asks for just over half the shared memory:
// its blocks cannot pair up, and they leave room on each SM for one block of the next kernel.
int Context::spread(const Grid& grid, int static_bytes) {
  if (grid.footprint == Footprint::Slight || !card.has_pdl) return grid.shared_bytes;
  const bool half = grid.footprint == Footprint::Half && static_cast<int>(grid.blocks.x) <= card.sm_count &&
                    grid.shared_bytes + static_bytes <= card.half_shared_bytes();
  follows_larger_half_ = half && !follows_larger_half_;
  return follows_larger_half_ ? card.half_shared_bytes() + (2 << 10) - static_bytes : grid.shared_bytes;
}

void Context::launch_untyped(const void* kernel, const Grid& grid, void* arguments) {
  if (before_launch) before_launch();
  if (lookahead.rehearsing()) return;
  const int shared_bytes = spread(grid, prepare(kernel));
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shared_bytes),
                                  .stream = stream,
                                  .attrs = &overlap,
                                  .numAttrs = card.has_pdl && !separated_ ? 1U : 0U};
  separated_ = false;
  check(cudaLaunchKernelExC(&config, kernel, &arguments));
}

}  // namespace outrider::ops::cuda
