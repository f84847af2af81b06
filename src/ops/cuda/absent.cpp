// Stands in for the GPU in a build without CUDA.
#include <memory>

#include "ops/cuda/open.h"

namespace outrider::ops {

std::unique_ptr<Device> open_cuda(const CudaOptions& /*options*/) {
  throw NoGpuDriver("this build has no CUDA support; install the CUDA toolkit and build again");
}

std::string describe_cuda(const CudaOptions& options) { return open_cuda(options)->name(); }

}  // namespace outrider::ops
