#include "ops/cuda/attention/cache_map.h"

#include <array>
#include <bit>

#include "ops/cuda/runtime/tensor_map.h"

namespace outrider::ops::cuda {
namespace {

CUtensorMap encode_map() {
  const std::array<cuuint64_t, 5> sizes{2048 + 64, 8, 4, (1 << 20) + 4, 1 << 25};
  const std::array<cuuint64_t, 4> strides{512, 128, 4096, kMapBase};
  const std::array<cuuint32_t, 5> box{64, 8, 4, 4, 1};
  return map_halves(std::bit_cast<void*>(kMapBase), sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace

const CUtensorMap& cache_map() {
  static const CUtensorMap kMap = encode_map();
  return kMap;
}

}  // namespace outrider::ops::cuda
