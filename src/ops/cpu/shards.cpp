#include "ops/cpu/shards.h"

#include <algorithm>
#include <cstddef>

namespace outrider::ops::cpu {
namespace {

std::byte* bytes_of(float* values) { return reinterpret_cast<std::byte*>(values); }

// Gathers `part` columns of each row from every rank. A whole row has each rank's first run, then each one's second...
void gather(Context& context, Collectives& ranks, Rows own, int part, int runs, Rows whole, int rows, int width) {
  const std::size_t rank_floats = static_cast<std::size_t>(rows) * part;
  const Rows parts{context.exchanged.take(rank_floats * ranks.ranks()), part};
  const std::size_t first_own = static_cast<std::size_t>(ranks.rank()) * rows;
  const int own_width = std::min(part, width - ranks.rank() * part);
  for (int row = 0; row < rows; ++row) std::copy_n(own[row], own_width, parts[first_own + row]);
  ranks.all_gather(bytes_of(parts.data), bytes_of(parts[first_own]), rank_floats * sizeof(float));
  const int run = part / runs;
  context.for_each(rows, width, [&](int row) {
    for (int piece = 0; piece * run < width; ++piece) {
      const float* from = parts[static_cast<std::size_t>(piece % ranks.ranks()) * rows + row];
      const int skipped = piece / ranks.ranks() * run;
      const int column = piece * run;
      std::copy_n(from + skipped, std::min(run, width - column), whole[row] + column);
    }
  });
}

}  // namespace

const float* whole_input(Context& context, const Operand& in, const Matrix& matrix) {
  if (matrix.shard.ranks == nullptr || in.width == matrix.columns) return rows_of(in).data;
  const Rows whole{context.gathered.take(static_cast<std::size_t>(context.rows()) * matrix.columns), matrix.columns};
  gather(context, *matrix.shard.ranks, rows_of(in), in.width, matrix.shard.input_runs, whole, context.rows(),
         matrix.columns);
  return whole.data;
}

void gather_columns(Context& context, Collectives& ranks, Rows values, int rows, int width) {
  const int part = part_size(width, ranks.ranks());
  const int first = ranks.rank() * part;
  if (rows > 0) gather(context, ranks, {values.data + first, values.width}, part, 1, values, rows, width);
}

void gather_rows(Collectives& ranks, Rows values, std::span<const int> starts) {
  for (int rank = 0; rank < ranks.ranks(); ++rank) {
    const std::size_t floats = values[starts[rank + 1]] - values[starts[rank]];
    ranks.broadcast(bytes_of(values[starts[rank]]), floats * sizeof(float), rank);
  }
}

}  // namespace outrider::ops::cpu
