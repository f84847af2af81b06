#include "ops/cuda/attention/cache_map.h"

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <stdexcept>

#include "ops/cuda/runtime/handles.h"
#include "ops/step.h"

namespace outrider::ops::cuda {
namespace {

CUtensorMap encode_map() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
  const std::array<cuuint64_t, 5> sizes{64, kPageTokens, 4, kMapBase / kMapUnit, 1 << 25};
  const std::array<cuuint64_t, 4> strides{512, 128, kMapUnit, kMapBase};
  const std::array<cuuint32_t, 5> box{64, kPageTokens, 4, 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, sizes.size(), std::bit_cast<void*>(kMapBase), sizes.data(), strides.data(),
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("CUDA: the KV cache's tensor map was refused");
  return map;
}

}  // namespace

const CUtensorMap& cache_map() {
  static const CUtensorMap kMap = encode_map();
  return kMap;
}

}  // namespace outrider::ops::cuda
