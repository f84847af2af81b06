#pragma once

#include "ops/schedules.h"
#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxActiveExperts = 16;

struct FeedForward {
  Matrix gate;
  Matrix up;
  Matrix down;
};

// With x = in_norm * n(residual), which residual.normed holds on entry, and F(x) = down (SiLU(gate x) * up x):
//   residual += sum of p_e F_e(x) over the chosen experts, best first, + sigmoid(shared_gate x) F_shared(x)
// The chosen experts have the `active` largest router logits, the lower index first on a tie; p is their softmax.
//
// In a tree step a quantised routed matrix takes 8-bit inputs (expert_arithmetic.h), so that every device gives the
// same F_e for the same x. Prefill may do so too.
struct Experts {
  const float* in_norm = nullptr;
  Matrix router;  // [experts, width]
  int active = 0;
  FeedForward routed;  // each with count = experts
  Matrix shared_gate;  // [1, width]
  FeedForward shared;
  Residual residual;
  Crossovers crossovers;
  Operand in;                    // unless its data is null, it is x. It is no norm's result, and `in_norm` is null
  float* out = nullptr;          // unless null, the sum goes here, as [rows, width], and the residual stays as it is
  Collectives* ranks = nullptr;  // unless null, they share the routed experts as shards.h says

  [[nodiscard]] const Operand& input() const { return in.data != nullptr ? in : residual.normed; }
};

}  // namespace outrider::ops
