#pragma once

#include <memory>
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

// Throws std::runtime_error with the reason if this build or machine has no usable GPU.
std::unique_ptr<Device> open_cuda(const CudaOptions& options = {});
// The card's kind and its driver, in one line. It throws likewise.
std::string describe_cuda(const CudaOptions& options = {});

}  // namespace outrider::ops
