// The CPU's GEMMs. Threads take ranges of a matrix's outputs and never split K, so their number changes no bit.
#pragma once

#include <span>

#include "ops/cpu/context.h"

namespace outrider::ops::cpu {

struct Inputs {
  const float* values = nullptr;
  const InputBlock* blocks = nullptr;  // null unless a quantised matrix reads them
  InputBits bits = InputBits::Sixteen;
};

// out = matrix in, or SiLU(matrix in) * (up in).
struct Product {
  const Matrix* matrix = nullptr;
  const Matrix* up = nullptr;
  int index = 0;  // among the matrices' `count`
  Inputs in;
  int rows = 0;
  const int* sources = nullptr;  // the input row of each row; null means the row itself
  Rows out;
  bool accumulate = false;
  int partial_sums = 1;
};

// Quantises the rows into `scratch` if any of `readers` needs that.
Inputs prepare_inputs(Context& context, const float* values, int rows, std::span<const Matrix> readers, InputBits bits,
                      Scratch<InputBlock>& scratch);
void multiply(Context& context, std::span<const Product> products);

}  // namespace outrider::ops::cpu
