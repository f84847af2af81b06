// The tensor map through which TMA loads 32 tokens of one head's keys or values, as FP16 [4][4 slabs][8 tokens][64].
#pragma once

#include <cuda.h>

#include <cstdint>

namespace outrider::ops::cuda {

// A CUDA graph holds the map by value and must serve any KV cache, so the map covers the whole address space. An
// address less kMapBase is cut in three: coordinate 0 has its low 12 bits, in values, 3 the next 20, and 4 the rest.
inline constexpr std::uint64_t kMapBase = std::uint64_t{1} << 32;

const CUtensorMap& cache_map();

}  // namespace outrider::ops::cuda
