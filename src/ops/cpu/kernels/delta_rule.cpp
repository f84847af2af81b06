// The delta rule's inner loops: one token's update of a strip of the state, and the causal convolution.
#include "ops/cpu/kernels/entries.h"
#include "ops/cpu/kernels/tiles.h"

namespace outrider::ops::cpu::OUTRIDER_ISA {
namespace {

constexpr int kStripVectors = kStripColumns / kLanes;
// Sums over this many interleaved sets of keys make enough independent chains to keep the multipliers busy.
constexpr int kChains = kCpuDeltaVectors / kStripVectors;

using ChainSums = Floats[kChains][kStripVectors];

OUTRIDER_INLINE Floats total(const ChainSums& sums, int vector) {
  Floats sum = sums[0][vector];
  OUTRIDER_UNROLL
  for (int chain = 1; chain < kChains; ++chain) sum += sums[chain][vector];
  return sum;
}

template <bool kStore, bool kAnswer>
void update_with(const StripUpdate update) {
  ChainSums recalled = {};
  for (int i = 0; i < kDeltaHeadSize; i += kChains) {
    OUTRIDER_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Floats key = splat(update.key[i + chain]);
      OUTRIDER_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Floats state = load(update.before + (i + chain) * kStripColumns + v * kLanes);
        recalled[chain][v] = multiply_add(state, key, recalled[chain][v]);
      }
    }
  }
  Floats change[kStripVectors];
  OUTRIDER_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    change[v] = update.beta * (load(update.value + v * kLanes) - update.decay * total(recalled, v));
  }

  ChainSums answer = {};
  for (int i = 0; i < kDeltaHeadSize; i += kChains) {
    OUTRIDER_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Floats key = splat(update.key[i + chain]);
      // A replay is the first to touch a strip in its step, and the next strip follows in memory.
      if constexpr (!kAnswer)
        prefetch<kStripColumns * sizeof(float)>(update.after + kStripValues + (i + chain) * kStripColumns);
      const Floats query = kAnswer ? splat(update.query[i + chain]) : Floats{};
      OUTRIDER_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const int at = (i + chain) * kStripColumns + v * kLanes;
        const Floats state = multiply_add(key, change[v], load(update.before + at) * update.decay);
        if constexpr (kStore) store(update.after + at, state);
        if constexpr (kAnswer) answer[chain][v] = multiply_add(state, query, answer[chain][v]);
      }
    }
  }
  if constexpr (kAnswer) {
    OUTRIDER_UNROLL
    for (int v = 0; v < kStripVectors; ++v) store(update.out + v * kLanes, total(answer, v));
  }
}

}  // namespace

void update_strip(const StripUpdate& update) {
  if (update.out == nullptr) {
    update_with<true, false>(update);
  } else if (update.after == nullptr) {
    update_with<false, true>(update);
  } else {
    update_with<true, true>(update);
  }
}

void convolve(const float* const* inputs, const float* taps, float length, float* out) {
  Floats squares{};
  for (int i = 0; i < kDeltaHeadSize; i += kLanes) {
    Floats sum{};
    OUTRIDER_UNROLL
    for (int tap = 0; tap < kConvolutionWidth; ++tap) {
      sum = multiply_add(load(taps + tap * kDeltaHeadSize + i), load(inputs[tap] + i), sum);
    }
    sum = times_sigmoid(sum, sum);
    squares = multiply_add(sum, sum, squares);
    store(out + i, sum);
  }
  if (length == 0) return;
  const float scale = length / __builtin_sqrtf(sum_of_lanes(squares)[0] + 1e-6F);
  for (int i = 0; i < kDeltaHeadSize; i += kLanes) store(out + i, load(out + i) * scale);
}

}  // namespace outrider::ops::cpu::OUTRIDER_ISA
