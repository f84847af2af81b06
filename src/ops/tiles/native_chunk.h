// Where things lie in a chunk of the seven types that have kernels of their own; layout.h defines the terms. The GPU's
// repacking kernel and codecs, and the CPU's products for offloaded experts, all take their addresses from here.
//
// `half` is 0 for row g and 1 for row g + 8. A lane's 8 quants are in the order of quant_column(). Where they are
// nibbles, a word has the first four in the low halves of its bytes. Every array starts at a multiple of 16 bytes.
#pragma once

#include "ops/tiles/layout.h"

namespace outrider::ops {

// Each type's chunk begins with runs of 16 bytes for each lane. In F16 and BF16 they go by [block][half] and hold 8
// values. In Q8_0 they go by [slab][block] and hold [half] 8 quants plus 128.
// In the K types they go by [slab] and hold [block][half] the low nibbles of 8 quants.
constexpr auto* lane_bytes(auto* chunk, int run, int lane) { return chunk + (run * kWarp + lane) * 16; }

inline constexpr int kRunsBytes = 4 * kWarp * 16;  // in a quantised type

// [block][half] FP16 scales.
constexpr auto* q8_scales(auto* chunk, int slab, int g) { return chunk + kRunsBytes + (slab * 8 + g) * 8; }

// A row of Q4_K or Q5_K has FP16 d and -dmin, and then three words of 6-bit numbers. Each word is the scale, minimum,
// scale and minimum of one slab, and the fourth slab's are spread over the top bits of those three.
constexpr auto* k_header(auto* chunk, int row) { return chunk + kRunsBytes + row * 16; }
// A word in which bits 2 * (2 * block + half) and the next of each byte top the low and the high nibble.
constexpr auto* q5_high_bits(auto* chunk, int slab, int lane) {
  return k_header(chunk, kTileRows) + (slab * kWarp + lane) * 4;
}

// [block] a word in which bits 4 * half to 4 * half + 3 of each byte top the low and the high nibble.
constexpr auto* q6_high_bits(auto* chunk, int slab, int lane) { return chunk + kRunsBytes + (slab * kWarp + lane) * 8; }
// [half] the four scales of a slab, plus 128.
constexpr auto* q6_scales(auto* chunk, int slab, int g) { return q6_high_bits(chunk, 4, 0) + (slab * 8 + g) * 8; }
// [half] FP16 d.
constexpr auto* q6_factors(auto* chunk, int g) { return q6_scales(chunk, 4, 0) + g * 4; }

}  // namespace outrider::ops
