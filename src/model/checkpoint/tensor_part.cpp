// Narrows a tensor to one rank's rows before anything is read or assembled.
#include <algorithm>
#include <cstddef>
#include <vector>

#include "model/checkpoint/tensor_table.h"

namespace outrider {

void TensorTable::narrow(const TensorPart& part, std::vector<Slice>& slices, StoredMatrices& shape) {
  if (part.rows.empty() && part.matrices.count == 0) return;
  const IndexRun matrices = part.matrices.count > 0 ? part.matrices : IndexRun{0, shape.count};
  std::vector<IndexRun> wanted;  // counted on through the stack
  if (part.rows.empty()) wanted.push_back({matrices.first * shape.rows, matrices.count * shape.rows});
  for (int matrix = matrices.first; matrix < matrices.first + matrices.count; ++matrix) {
    for (const IndexRun& run : part.rows) wanted.push_back({matrix * shape.rows + run.first, run.count});
  }

  std::vector<Slice> narrowed;
  auto slice = slices.begin();
  int start = 0;  // of that slice
  int total = 0;
  for (const IndexRun& run : wanted) {
    for (int row = run.first; row < run.first + run.count;) {
      for (; row >= start + slice->data.rows; ++slice) start += slice->data.rows;
      const int count = std::min(run.first + run.count, start + slice->data.rows) - row;
      Slice& own = narrowed.emplace_back(*slice);
      own.data.rows = count;
      if (own.scaled) {
        own.scaled->first += row - start;
        own.scaled->count = count;
      } else {
        const std::size_t stride = row_bytes(own.data.type, own.data.columns);
        own.data.bytes = own.data.bytes.subspan((row - start) * stride, count * stride);
      }
      row += count;
    }
    total += run.count;
  }
  slices = std::move(narrowed);
  shape.rows = total / matrices.count;
  shape.count = matrices.count;
}

}  // namespace outrider
