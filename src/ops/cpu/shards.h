// The CPU's side of ops/shards.h. A rank writes its own columns of a result in place, and then gathers the others'.
#pragma once

#include <span>

#include "ops/cpu/context.h"
#include "ops/shards.h"

namespace outrider::ops::cpu {

// Gives the whole input of a matrix, of which `in` may be this rank's part.
const float* whole_input(Context& context, const Operand& in, const Matrix& matrix);

// Fills in the columns that the other ranks made. The rows are `width` wide, and as far apart as `values` says.
void gather_columns(Context& context, Collectives& ranks, Rows values, int rows, int width);

// Fills in the rows that the other ranks made. Rank r made those from starts[r] up to starts[r + 1].
void gather_rows(Collectives& ranks, Rows values, std::span<const int> starts);

}  // namespace outrider::ops::cpu
