// Where a step's rows are in the KV cache, and the RMSNorm and RoPE of a head. Attention and its indexer share these.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/attention.h"
#include "ops/cpu/kernels.h"
#include "ops/step.h"

namespace outrider::ops::cpu {

using RopePosition = std::array<std::int32_t, 3>;

struct Place {
  const BoundSequence* sequence;
  int index;  // in the KV cache
  int position;
  RopePosition rope;
};

inline std::vector<Place> places_of(const BoundStep& step) {
  std::vector<Place> places;
  for (const BoundSequence& sequence : step.sequences) {
    for (int i = 0; i < sequence.row_count; ++i) {
      const BoundRow& row = step.rows[sequence.first_row + i];
      const int position = row.parent < 0 ? sequence.start : places[sequence.first_row + row.parent].position + 1;
      RopePosition rope = row.rope_offsets;
      for (std::int32_t& axis : rope) axis += position;
      places.push_back({&sequence, sequence.start + i, position, rope});
    }
  }
  return places;
}

// Gives each pair's cosine, and then each pair's sine.
inline void find_turns(const Attention& op, const RopePosition& position, float* turns) {
  const int pairs = op.shape.rotary_size / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const float angle = static_cast<float>(position[pair % 3]) * op.frequencies[pair];
    turns[pair] = std::cos(angle) * op.rope_scale;
    turns[pairs + pair] = std::sin(angle) * op.rope_scale;
  }
}

inline void norm_and_rope(const Kernels& kernels, const Attention& op, const float* turns, const float* in,
                          const float* norm, int size, float* out) {
  if (norm != nullptr) {
    kernels.rms_norm(in, norm, op.epsilon, size, out);
  } else {
    std::copy_n(in, size, out);
  }
  const int pairs = op.shape.rotary_size / 2;
  const float* sines = turns + pairs;
  const int stride = op.shape.rotate_neighbours ? 2 : 1;
  const int partner = op.shape.rotate_neighbours ? 1 : pairs;
  for (int pair = 0; pair < pairs; ++pair, out += stride) {
    const float first = out[0];
    const float second = out[partner];
    out[0] = first * turns[pair] - second * sines[pair];
    out[partner] = second * turns[pair] + first * sines[pair];
  }
}

}  // namespace outrider::ops::cpu
