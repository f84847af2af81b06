#pragma once

#include <cstdint>

#include "ops/cpu/operators.h"
#include "ops/sparse_attention.h"

namespace outrider::ops::cpu {

struct IndexerScratch {
  Scratch<float> queries;
  Scratch<float> scores;
  Scratch<std::int32_t> chosen;
  Scratch<int> indices;
  Scratch<int> counts;
};

// Caches the step's raw keys and block keys and, unless it is cache_only, lists the keys that each row sees.
ChosenKeys choose_keys(Context& context, const SparseAttention& op, IndexerScratch& scratch);

}  // namespace outrider::ops::cpu
