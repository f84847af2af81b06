// The one way in which a test gets a GPU, so that no fault of the GPU's code can pass for an absent card.
#pragma once

#include <gtest/gtest.h>

#include <memory>

#include "ops/cuda/open.h"

namespace outrider {

// Every test program sets this if it is given --require-gpu.
inline bool gpu_is_required = false;

// Marks the test as skipped and gives null if there is no driver or the build has no CUDA, unless a GPU is required.
// Every other error goes on, and fails the test.
inline std::unique_ptr<ops::Device> open_gpu_or_skip(const ops::CudaOptions& options = {}) {
  try {
    return ops::open_cuda(options);
  } catch (const ops::NoGpuDriver& error) {
    if (gpu_is_required) throw;
    [&] { GTEST_SKIP() << error.what(); }();
    return nullptr;
  }
}

}  // namespace outrider
