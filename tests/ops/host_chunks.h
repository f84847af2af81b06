// The GPU's tiles, filled on the host.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/half.h"
#include "ops/tiles/generic_chunk.h"
#include "ops/weights.h"

namespace outrider::ops {

// The Machine of generic_chunk.h.
struct Host {
  static Word pick_bytes(Word low, Word high, Word selector) {
    const std::uint64_t both = std::uint64_t{high} << 32 | low;
    Word result = 0;
    for (int i = 0; i < 4; ++i) result |= (both >> (8 * (selector >> (4 * i) & 15)) & 255) << (8 * i);
    return result;
  }
  static float from_half(Word word) { return float_from_f16(word); }
  static float from_bits(Word word) { return std::bit_cast<float>(word); }
  static Word grid(Word index) { return kCodeBooks.points[index]; }
};

// For one quantised matrix of whole tiles.
std::vector<std::byte> in_tiles(const Weights& weights);

}  // namespace outrider::ops
