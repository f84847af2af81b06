// The operators that only block drafters use. They choose no token of the target's, so a row's bits may depend on its
// neighbours. A block is a sequence of a tree step whose rows are one chain.
#pragma once

#include <cstdint>

#include "ops/attention.h"
#include "ops/sample.h"
#include "ops/tensors.h"

namespace outrider::ops {

// Brings any residual stream within an operand's range.
inline constexpr float kTapScale = 1.0F / 16;

// out[row, first_column + c] = kTapScale * residual[row, c], in a step of either kind.
struct Tap {
  const float* residual = nullptr;  // [rows, width]
  int width = 0;
  Operand out;
  int first_column = 0;  // a multiple of 32
};

// Attention with cache_only, for `layers` layers that lie one after the other in a page, in a step of either kind.
struct CacheLayers {
  Attention first;  // `projected` is [rows, layers, keys | values] and `key_norm` is [layers, head_size]
  int layers = 0;
};

// Which keys a row of a block sees.
struct BlockMask {
  bool causal = true;  // otherwise it sees the block's later rows too
  int window = 0;      // 0 for none, else at least kMaxTreeRows: the row at position p sees no key up to p - window
  bool window_from_start = false;  // every row sees the `window` keys before its block instead

  [[nodiscard]] constexpr int first_key(int start, int position) const {
    const int first = window_from_start ? start - window : position - window + 1;
    return window > 0 && first > 0 ? first : 0;
  }
};

struct BlockAttention {
  Attention attention;  // with first_key 0
  BlockMask mask;
  int most_rows = 0;  // of a block
};

// Mixes each row of a block with those before it, by weights that depend on the row:
//   conv(z)[i, c] = sum over t <= i of (base[t, c] + deltas[i, t, c / group]) * z[i - t, c]
struct RowMixer {
  int taps = 0;
  int group = 0;
  const float* base = nullptr;    // [taps, width]
  const float* deltas = nullptr;  // [taps, width / group] for each row
  int delta_stride = 0;           // from one row's to the next
};

// out = conv(the norm of the residual stream that in.normed holds)
struct MixInput {
  RowMixer mixer;
  Residual in;
  Operand out;
};

// residual += conv(in)
struct MixResidual {
  RowMixer mixer;
  const float* in = nullptr;  // [rows, width]
  Residual residual;
};

inline constexpr int kMaxCandidates = 256;
inline constexpr int kMaxClasses = 4;
inline constexpr int kClassRun = 32;  // column c is in class c / kClassRun % classes
inline constexpr int kMaxSelectRank = 1024;

// Makes each block's draws in order, as Sample does, but each only among the `candidates` largest logits of each class
// (any of them on a tie). With p the token drawn before, or at first the block's first token, candidate c's logit is
//   logit + sum over r of predecessors[p, r] * factors[row, r] * successors[c, r]
// Penalties count the tokens drawn before. No log-probabilities are given.
struct Select {
  Sample from;
  int candidates = 0;
  int classes = 1;
  int rank = 0;                                 // a multiple of 8; 0 adds nothing
  const std::uint16_t* predecessors = nullptr;  // FP16 [tokens, rank]
  const std::uint16_t* successors = nullptr;    // likewise, or [columns, rank]
  bool successors_by_column = false;
  const float* factors = nullptr;  // [rows, rank]; null means ones

  // Unless the first is null, the winner's confidence is sigmoid(logits[row] + weights . predecessors[p] + bias), and
  // the others' shares are scaled to the rest.
  const float* confidence_logits = nullptr;
  const float* confidence_weights = nullptr;  // [rank]
  float confidence_bias = 0;
};

// What the shares of the runners-up are multiplied by, when the winner's becomes `confidence`.
OUTRIDER_PORTABLE float rest_scale(float share, float confidence) { return (1 - confidence) / fmaxf(1 - share, 1e-4F); }

// To be called within Device::run(), like Device::apply().
class Drafting {
 public:
  Drafting() = default;
  Drafting(const Drafting&) = delete;
  Drafting& operator=(const Drafting&) = delete;
  virtual ~Drafting() = default;

  virtual void apply(const Tap& op) = 0;
  virtual void apply(const CacheLayers& op) = 0;
  virtual void apply(const BlockAttention& op) = 0;
  virtual void apply(const MixInput& op) = 0;
  virtual void apply(const MixResidual& op) = 0;
  virtual void apply(const Select& op) = 0;
};

}  // namespace outrider::ops
