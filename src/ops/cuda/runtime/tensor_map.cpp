#include "ops/cuda/runtime/tensor_map.h"

#include <cuda_runtime.h>

#include <array>
#include <stdexcept>

#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

CUtensorMap map_halves(void* data, std::span<const cuuint64_t> sizes, std::span<const cuuint64_t> strides,
                       std::span<const cuuint32_t> box, CUtensorMapL2promotion promotion) {
  static const auto kEncode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status = kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, sizes.size(), data, sizes.data(),
                                  strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                  CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA: a tensor map was refused");
  return map;
}

}  // namespace outrider::ops::cuda
