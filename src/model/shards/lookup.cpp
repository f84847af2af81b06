#include "model/shards/lookup.h"

#include <cstddef>
#include <stdexcept>
#include <vector>

#include "ops/shards.h"

namespace outrider {

SharedLookup::SharedLookup(const ops::Matrix& table, const Shard& shard, int max_rows, Arena& arena)
    : device_(arena.device()),
      table_(table),
      shard_(shard),
      rows_{arena.take<float>(static_cast<std::size_t>(max_rows) * table.columns),
            arena.take_operand(max_rows, table.columns), arena.take<float>(table.columns)} {
  rows_.normed.epsilon = 1;
}

void SharedLookup::embed(ops::BoundStep& step) {
  const int part = ops::part_size(table_.shard.whole_rows, shard_.ranks);
  std::vector<float*> starts;
  float* next = rows_.values;
  own_.rows.clear();
  for (int rank = 0; rank < shard_.ranks; ++rank) {
    starts.push_back(next);
    for (ops::BoundRow& row : step.rows) {
      if (row.token_in != nullptr) throw std::invalid_argument("in a tensor split the host must know every token");
      if (row.embedding != nullptr || row.token / part != rank) continue;
      if (rank == shard_.rank) own_.rows.push_back({.token = row.token % part});
      row.embedding = next;
      next += table_.columns;
    }
  }
  starts.push_back(next);

  if (!own_.rows.empty()) {
    own_.sequences = {{.row_count = static_cast<int>(own_.rows.size())}};
    const ops::Embed op{table_, {starts[shard_.rank], rows_.normed, rows_.norm}};
    device_.run(own_, ops::Device::kUnrecorded, [&] { device_.apply(op); });
  }
  for (int rank = 0; rank < shard_.ranks; ++rank) {
    const std::size_t bytes = (starts[rank + 1] - starts[rank]) * sizeof(float);
    shard_.collectives->broadcast(reinterpret_cast<std::byte*>(starts[rank]), bytes, rank);
  }
}

}  // namespace outrider
