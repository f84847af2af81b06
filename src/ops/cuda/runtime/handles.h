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

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory("the GPU is out of memory");
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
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

// Host memory that kernels can address.
template <class T>
using Pinned = Owned<T*, cudaFreeHost>;

template <class T>
Pinned<T> allocate_pinned(std::size_t count) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, count * sizeof(T)));
  return Pinned<T>(static_cast<T*>(memory));
}

// This is safe during the capture of a CUDA graph, since it leaves the capturing stream alone.
inline Buffer allocate_zeroed(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  Buffer buffer(static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFree(owned); });
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
  return buffer;
}

}  // namespace outrider::ops::cuda
