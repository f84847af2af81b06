// The CPU's layout of a matrix. A panel is as many rows as a kernel multiplies at once, interleaved so that one vector
// load gives the same word (or FP16 number) of each row. The bits are the file's own, but see regrouped.h.
#pragma once

#include <cstddef>

#include "ops/cpu/context.h"

namespace outrider::ops::cpu {

// A multiple of every panel's height.
inline constexpr int kTallestPanel = 32;

std::size_t packed_bytes(const Kernels& kernels, const Matrix& matrix);
// The panel that holds `row` of matrix `index`.
std::byte* panel_of(const Kernels& kernels, const Matrix& matrix, int index, int row);
void pack(Context& context, const Matrix& to, int index, int first_row, const MatrixData& from);
void unpack_row(const Kernels& kernels, const Matrix& matrix, int row, float* out);

}  // namespace outrider::ops::cpu
