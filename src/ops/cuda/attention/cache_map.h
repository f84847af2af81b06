// The tensor map through which TMA loads one head's keys or values of a page, as FP16 [4 slabs][64 tokens][64].
#pragma once

#include <cuda.h>

#include <cstdint>

namespace outrider::ops::cuda {

// A CUDA graph holds the map by value and must serve any KV cache, so the map covers the whole address space. Its last
// two coordinates are an address less kMapBase: the low 32 bits in units of kMapUnit, and the high bits.
inline constexpr int kMapUnit = 128;
inline constexpr std::uint64_t kMapBase = std::uint64_t{1} << 32;

const CUtensorMap& cache_map();

}  // namespace outrider::ops::cuda
