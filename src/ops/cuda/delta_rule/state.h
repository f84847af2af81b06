// The gated delta rule's recurrent state on the GPU, as FP32 for each value head of a sequence. Every head has its own
// copy of the query and key channels that it shares with others, so that no block reads what another one writes.
#pragma once

#include <array>

#include "ops/delta_rule.h"
#include "ops/step.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

inline constexpr int kHeadChannels = 3 * kDeltaHeadSize;  // query, key, value
inline constexpr int kHistory = kConvolutionWidth - 1;

struct alignas(256) HeadState {
  std::array<std::array<float, kDeltaHeadSize>, kDeltaHeadSize> matrix;  // [value][key]
  std::array<std::array<float, kHeadChannels>, kHistory> history;        // oldest first
};

// A tree step keeps this of each row. The next one replays accepted rows from it: S = decay * S + key * update'.
struct alignas(128) HeadPending {
  std::array<float, kHeadChannels> inputs;
  std::array<float, kDeltaHeadSize> key;
  std::array<float, kDeltaHeadSize> update;
};

// A pending row has every head's HeadPending, and then every head's decay.
constexpr int pending_row_bytes(int heads) {
  return heads * static_cast<int>(sizeof(HeadPending)) + round_up(heads * static_cast<int>(sizeof(float)), 128);
}

// Gives the columns of a row of DeltaRule::projected.
struct DeltaColumns {
  DeltaShape shape;

  [[nodiscard]] constexpr int channel(int head, int index) const {
    const int key_head = shape.tiled_heads ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    const int part = index / kDeltaHeadSize;
    return (part * shape.key_heads + (part == 2 ? head : key_head)) * kDeltaHeadSize + index % kDeltaHeadSize;
  }
  [[nodiscard]] constexpr int z(int head) const {
    return (2 * shape.key_heads + shape.value_heads + head) * kDeltaHeadSize;
  }
  [[nodiscard]] constexpr int a(int head) const { return z(shape.value_heads) + head; }
  [[nodiscard]] constexpr int b(int head) const { return a(shape.value_heads) + head; }
  [[nodiscard]] constexpr int width() const { return b(shape.value_heads); }
};

}  // namespace outrider::ops::cuda
