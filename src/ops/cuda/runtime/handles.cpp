#include "ops/cuda/runtime/handles.h"

#include <fmt/core.h>

#include <stdexcept>

namespace outrider::ops::cuda {
namespace {

// After one of these, every CUDA call of the process fails.
bool is_fatal(cudaError_t status) {
  switch (status) {
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorECCUncorrectable:
      return true;
    default:
      return false;
  }
}

}  // namespace

void fail(cudaError_t status) {
  cudaGetLastError();
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory("the GPU is out of memory");
  if (!is_fatal(status)) throw std::runtime_error(fmt::format("CUDA: {}", cudaGetErrorString(status)));
  throw DeviceLost(fmt::format(
      "the GPU is lost until this program is started again: {} ({})",
      status == cudaErrorLaunchTimeout ? "the display's watchdog stopped a kernel" : cudaGetErrorString(status),
      cudaGetErrorName(status)));
}

}  // namespace outrider::ops::cuda
