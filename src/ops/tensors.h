// What operators read and write. These are views: the memory belongs to a Buffer.
#pragma once

#include <cstddef>

#include "formats/weight_type.h"

namespace outrider::ops {

class Collectives;

// Says that a matrix has only some rows of a taller one, which ranks share; see shards.h.
struct MatrixShard {
  int whole_rows = 0;   // they decide the order of its sums; 0 if it is whole
  int input_width = 0;  // of each rank's part of the input; 0 if each has all of it
  int input_runs = 1;   // the whole input has each part's first run, then each one's second, and so on
  Collectives* ranks = nullptr;
};

// `count` matrices of one shape in the device's own layout. Columns are a multiple of 32.
struct Matrix {
  std::byte* data = nullptr;
  WeightType type = WeightType::F32;
  int rows = 0;
  int columns = 0;
  int count = 1;
  MatrixShard shard{};

  // The widths of the operand that an operator takes for it, and of the result that it gives.
  [[nodiscard]] constexpr int inputs() const { return shard.input_width > 0 ? shard.input_width : columns; }
  [[nodiscard]] constexpr int outputs() const { return shard.ranks != nullptr ? shard.whole_rows : rows; }
};

// The input of a matrix product: `width` values for each row of the step, in the device's own format.
// It lasts for one step. Values must stay within +-65,504, and within +-1,000,000 before a norm.
struct Operand {
  std::byte* data = nullptr;
  int width = 0;
  float* squares = nullptr;  // lets a device put off the division of a norm; null unless the operand is a norm's result
  float epsilon = 0;         // of that norm
};

// The residual stream. An operator that changes it also leaves norm * x / sqrt(mean(x^2) + epsilon) in `normed`.
struct Residual {
  float* values = nullptr;  // [rows, normed.width]
  Operand normed;
  const float* norm = nullptr;  // the weights of the norm that comes next
};

}  // namespace outrider::ops
