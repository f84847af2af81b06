#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "ops/device.h"

namespace outrider::ops {

struct CudaOptions {
  int index = 0;
  bool portable = false;  // leave Hopper's own instructions unused, as other cards must
  // Takes the wide schedule of dense products for every step of over 16 rows, so that small tests reach it.
  bool always_wide = false;
  int sm_count = 0;  // plans launches as if the card had this many SMs, unless 0; tests show that it changes no bit
};

// The machine has no NVIDIA driver at all, or the build has no CUDA.
class NoGpuDriver : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Throws NoGpuDriver, or another std::runtime_error that says why the GPU cannot be used.
std::unique_ptr<Device> open_cuda(const CudaOptions& options = {});
// The card's kind and its driver, in one line. It throws likewise.
std::string describe_cuda(const CudaOptions& options = {});

}  // namespace outrider::ops
