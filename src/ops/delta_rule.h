#pragma once

#include <cstddef>

#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kDeltaHeadSize = 128;
inline constexpr int kConvolutionWidth = 4;

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  bool tiled_heads = false;   // value head j uses key head j % key_heads (GGUF), not j / (value_heads / key_heads)
  bool sigmoid_gate = false;  // the output is multiplied by sigmoid(z), not by SiLU(z)
};

// Of one layer and sequence, in the device's own layout; multiples of 256.
struct DeltaBytes {
  std::size_t state = 0;
  std::size_t pending = 0;
};

// Gated DeltaNet between its projections. Along a row's path, in FP32:
//   q, k, v = SiLU(causal convolution);  k /= sqrt(sum k^2 + 1e-6);  q /= sqrt(sum q^2 + 1e-6) * sqrt(128)
//   S *= exp(decay * softplus(a + dt_bias));  u = sigmoid(b) * (v - S'k);  S += k u';  o = S'q
//   out = norm * o / sqrt(mean(o^2) + epsilon) * SiLU(z)
// A prefill step leaves the state after its last row. A tree step first adds the sequence's replay rows to the state
// and stores it; its own rows go only to `pending`. Replaying a row gives the bits that running it gave.
struct DeltaRule {
  DeltaShape shape;
  const float* projected = nullptr;    // [rows, q | k | v | z | a | b]
  const float* convolution = nullptr;  // [channels of q | k | v, kConvolutionWidth], oldest tap first
  const float* decay = nullptr;        // [value_heads], -exp(A_log)
  const float* dt_bias = nullptr;      // [value_heads]
  const float* norm = nullptr;         // [kDeltaHeadSize]
  float epsilon = 0;
  std::size_t state_offset = 0;  // of this layer in StepSequence::state
  std::size_t pending_offset = 0;
  Operand out;
};

}  // namespace outrider::ops
