// Describes FP16 tensors to TMA. Boxes arrive in shared memory with WGMMA's 128-byte swizzle, and zeros past the edges.
#pragma once

#include <cuda.h>

#include <span>

namespace outrider::ops::cuda {

// The innermost dimension comes first. Strides are in bytes, and start at the second dimension.
CUtensorMap map_halves(void* data, std::span<const cuuint64_t> sizes, std::span<const cuuint64_t> strides,
                       std::span<const cuuint32_t> box, CUtensorMapL2promotion promotion);

}  // namespace outrider::ops::cuda
