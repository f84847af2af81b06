// Products of a weight matrix [out, in] with each row of the step.
#pragma once

#include <vector>

#include "ops/tensors.h"

namespace outrider::ops {

inline constexpr int kMaxProjections = 4;

// out[row] = the products of the matrices with in[row], one after the other. Their types may differ.
struct Project {
  Operand in;
  std::vector<Matrix> matrices;  // at most kMaxProjections
  float* out = nullptr;          // [rows, the sum of the matrices' rows]
};

// out = SiLU(gate in) * (up in)
struct ProjectGated {
  Operand in;
  Matrix gate;
  Matrix up;
  Operand out;
};

// residual += matrix in, or residual = matrix in. `in` is not residual.normed.
struct ProjectResidual {
  Operand in;
  Matrix matrix;
  Residual residual;
  bool overwrite = false;
};

// h = norm * x / sqrt(mean(x^2) + epsilon) goes to each row's hidden_out, and logits[d] = head h for each draw d.
struct LmHead {
  const float* residual = nullptr;  // [rows, head.columns]
  const float* norm = nullptr;
  float epsilon = 0;
  Matrix head;
  float* logits = nullptr;  // [draws, head.rows]
};

}  // namespace outrider::ops
