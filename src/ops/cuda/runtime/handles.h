// Checked calls and owning handles for the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ops/device.h"

namespace outrider::ops::cuda {

// Throws OutOfMemory, DeviceLost or another std::runtime_error.
[[noreturn]] void fail(cudaError_t status);

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail(status);
}

template <auto Destroy>
struct Destroyer {
  void operator()(auto* object) const { Destroy(object); }
};

template <class Pointer, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroyer<Destroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using CapturedGraph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// A little host memory that kernels can address. runtime/memory.h has the large allocations.
template <class T>
using Pinned = Owned<T*, cudaFreeHost>;

template <class T>
Pinned<T> allocate_pinned(std::size_t count) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, count * sizeof(T)));
  return Pinned<T>(static_cast<T*>(memory));
}

// This is safe during the capture of a CUDA graph, since it leaves the capturing stream alone.
Buffer allocate_zeroed(std::size_t bytes);

}  // namespace outrider::ops::cuda
