// How the Q4 cache rounds, on every device. It decides bits.
//
// A few dimensions of a key are often far larger than the rest, and would leave their block's other values next to no
// levels. So keys and queries are first multiplied by the orthonormal Hadamard matrix of the head's size, which spreads
// them over all dimensions and keeps every dot product. Values are not rotated.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "ops/attention.h"
#include "ops/portable.h"

namespace outrider::ops {

// One of the head_size / 2 independent steps of a stage of the rotation. The stages' distances are 1, 2, 4 and so on,
// and the last also divides by the root of the size.
OUTRIDER_PORTABLE void hadamard_step(float* head, int head_size, int distance, int step) {
  const float scale = 2 * distance == head_size ? 1 / sqrtf(static_cast<float>(head_size)) : 1;
  float* first = head + (2 * step - (step & (distance - 1)));
  const float difference = first[0] - first[distance];
  first[0] = (first[0] + first[distance]) * scale;
  first[distance] = difference * scale;
}

inline constexpr int kFourBitBytes = kCacheBlock / 2;
inline constexpr int kFourBitOffset = 8;

// Rounds a block and gives its step. As in GGUF's Q4_0, byte i holds level i + 8 below level (i + 16) + 8.
//
// The largest value is tried at several places near level -8, and the levels that point most nearly along the block
// win. The step then makes the error orthogonal to the block, so that a query loses nothing on a key that it matches.
OUTRIDER_PORTABLE float round_to_four_bits(const float* values, std::uint8_t* bytes) {
  constexpr int kTries = 5;
  constexpr float kSmallest = 1e-15F;  // keeps the quotients finite
  float extreme = kSmallest;
  float squares = 0;
  for (int i = 0; i < kCacheBlock; ++i) {
    extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    squares += values[i] * values[i];
  }
  const auto level = [](float scaled) { return fminf(fmaxf(rintf(scaled), -kFourBitOffset), kFourBitOffset - 1); };
  std::array<float, kTries> factors{-7.2F, -7.6F, -8.0F, -8.4F, -8.8F};
  std::array<float, kTries> dots{};
  std::array<float, kTries> lengths{};
  for (float& factor : factors) factor /= extreme;
  for (int i = 0; i < kCacheBlock; ++i) {
    for (int t = 0; t < kTries; ++t) {
      const float own = level(values[i] * factors[t]);
      dots[t] += own * values[i];
      lengths[t] += own * own;
    }
  }
  float best_fit = 0;
  float factor = 0;
  float dot = 0;
  for (int t = 0; t < kTries; ++t) {
    const float fit = dots[t] * dots[t] / fmaxf(lengths[t], 1);
    if (fit > best_fit) {
      best_fit = fit;
      factor = factors[t];
      dot = dots[t];
    }
  }
  const auto code = [&](int i) { return static_cast<int>(level(values[i] * factor)) + kFourBitOffset; };
  for (int i = 0; i < kFourBitBytes; ++i) bytes[i] = static_cast<std::uint8_t>(code(i) | code(i + kFourBitBytes) << 4);
  return best_fit > 0 ? squares / dot : 0;
}

}  // namespace outrider::ops
