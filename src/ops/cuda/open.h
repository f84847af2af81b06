// Opens a GPU. This header needs no CUDA, and a build without CUDA has it too.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "ops/device.h"

namespace outrider::ops {

struct CudaOptions {
  std::optional<int> index;  // without it, the card that had most free memory when the process first asked
  bool portable = false;     // leaves PDL, TMA and WGMMA unused, and plans for the smallest cards' shared memory
  // Every dense GEMM of over 16 rows takes the large-M kernel, so that small tests reach it.
  bool always_large_m = false;
  int sm_count = 0;  // plans launches as if the card had this many SMs, unless 0; tests show that it changes no bit
  std::optional<std::size_t> pinned_limit;  // the most host memory that the process may pin
};

// The machine has no NVIDIA driver at all, or the build has no CUDA.
class NoGpuDriver : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws NoGpuDriver, or another std::runtime_error that says why the GPU cannot be used.
std::unique_ptr<Device> open_cuda(const CudaOptions& options = {});
// Gives the card's kind and its driver in one line. It throws likewise.
std::string describe_cuda(const CudaOptions& options = {});

}  // namespace outrider::ops
