// Checks operators whose rows do not see each other. A row's input is decided by its token, so a reference for a few
// tokens serves steps of any size.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/workbench.h"

namespace outrider::ops {

inline constexpr int kTokens = 37;
inline constexpr int kMostRows = 700;

// An operand with known values for each token.
struct Source {
  Operand operand;
  Grid values;
  std::function<void()> make;
  Residual residual;              // if it is a norm's result
  const float* hidden = nullptr;  // [kTokens, operand.width / 2], if it is joined
};

// The norm's result that Embed leaves. `table` must hold FP16 values.
Source embedded(Workbench& bench, const Grid& table, const Grid& norm, float epsilon = kEpsilon);
Source embedded(Workbench& bench, int width);
// What MtpInput gives. The width is a multiple of 64, and `norm` is both halves' weights.
Source joined(Workbench& bench, const Grid& norm);
Source joined(Workbench& bench, int width);

struct RowOutput {
  std::string name;
  const float* values = nullptr;  // [kMostRows, expected.columns]
  Grid expected;                  // by token
  Tolerance tolerance;
  Grid expected_in_prefill;  // if it is another
};

struct RowCase {
  std::string name;
  Source source;
  std::function<void()> operators;
  std::vector<RowOutput> outputs;
  long products_per_row = 0;  // a CPU is spared the largest steps of a costly case
};

// Sequences of up to kMaxTreeRows rows with random tokens, or a part of one fixed prompt.
BoundStep tree_step(Random& random, int rows);
BoundStep prefill_step(int start, int rows);

// Runs tree steps, CUDA graphs of them and prefill steps of many sizes. Each must be near the expected values, and give
// a token (in prefill, a position) the bits that it had in the first step of its kind.
void check_rows(Workbench& bench, const RowCase& checked);

}  // namespace outrider::ops
