// Weight matrices as a file stores them, and their products in double precision.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "formats/weight_type.h"
#include "ops/numbers.h"

namespace outrider::ops {

struct Weights {
  WeightType type = WeightType::F32;
  int rows = 0;
  int columns = 0;
  int count = 1;
  std::vector<std::byte> bytes;

  // Rows are counted on through all `count` matrices.
  [[nodiscard]] MatrixData data(int first_row, int row_count) const;
  [[nodiscard]] Grid decoded(int index = 0) const;
  [[nodiscard]] Grid times(const Grid& in, int index = 0) const;
  [[nodiscard]] std::string describe() const;
};

// Products keep roughly the size of their inputs. Quantised blocks are random bytes under factors that vary, so they
// hold every quant, scale and minimum.
Weights random_weights(Random& random, WeightType type, int rows, int columns, int count = 1);
Weights encoded_weights(WeightType type, const Grid& values);

}  // namespace outrider::ops
