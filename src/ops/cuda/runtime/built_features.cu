// A kernel reports the architecture that it was compiled for, since only the driver knows which code it chose.
#include "ops/cuda/runtime/built_features.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {
namespace {

__global__ void features_kernel(BuiltFeatures* features) {
  *features = {};
#if __CUDA_ARCH__ >= 900
  features->capability_9 = true;
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  features->warpgroups = true;
#endif
}

}  // namespace

std::optional<BuiltFeatures> built_features() {
  const Pinned<BuiltFeatures> features = allocate_pinned<BuiltFeatures>(1);
  BuiltFeatures* address = features.get();
  void* arguments = static_cast<void*>(&address);
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(features_kernel), 1, 1, &arguments, 0, cudaStreamPerThread);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return std::nullopt;
  }
  check(status);
  check(cudaStreamSynchronize(cudaStreamPerThread));
  return *features;
}

}  // namespace outrider::ops::cuda
