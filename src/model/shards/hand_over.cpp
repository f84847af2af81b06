#include "model/shards/hand_over.h"

#include <algorithm>

#include "ops/collectives.h"

namespace outrider {

HandOver::HandOver(const ModelOptions& options, Arena& arena) : device_(arena.device()), shard_(options.shard) {
  if (shard_.draws() || options.draft == nullptr) return;
  passed_taps_.emplace(options.draft->config(),
                       ops::padded_rows(std::max(options.max_prefill_rows, options.max_tree_rows)), arena);
}

void HandOver::begin(const ops::Step& step) {
  kind_ = step.kind;
  rows_ = static_cast<int>(step.rows.size());
  if (kind_ == ops::StepKind::Tree) rows_ = ops::padded_rows(rows_);
}

// `layer` is the first one after the cut.
std::vector<std::span<std::byte>> HandOver::carried(ResidualStream& residual, const Taps* taps, int layer) const {
  std::vector<std::span<std::byte>> memory = residual.carried(rows_, kind_);
  if (taps != nullptr && taps->has_any_before(layer)) {
    memory.emplace_back(taps->operand().data, device_.operand_bytes(rows_, taps->operand().width));
  }
  return memory;
}

void HandOver::receive(ResidualStream& residual, const Taps* taps) const {
  for (const std::span<std::byte> memory : carried(residual, taps, shard_.first_layer)) {
    shard_.collectives->receive(memory.data(), memory.size(), (shard_.rank + shard_.ranks - 1) % shard_.ranks);
  }
}

void HandOver::send(ResidualStream& residual, const Taps* taps) const {
  for (const std::span<std::byte> memory : carried(residual, taps, shard_.end_layer)) {
    shard_.collectives->send(memory.data(), memory.size(), (shard_.rank + 1) % shard_.ranks);
  }
}

}  // namespace outrider
