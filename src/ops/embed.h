#pragma once

#include "ops/tensors.h"

namespace outrider::ops {

// residual = table[row.token]
struct Embed {
  Matrix table;
  Residual residual;
};

// The input of the MTP layer: out = [token_norm * n(table[row.token]), hidden_norm * n(row.hidden_in)],
// with n(x) = x / sqrt(mean(x^2) + epsilon). A null hidden_in counts as zeros.
struct MtpInput {
  Matrix table;
  const float* token_norm = nullptr;
  const float* hidden_norm = nullptr;
  float epsilon = 0;
  Operand out;  // twice as wide as the table
};

}  // namespace outrider::ops
