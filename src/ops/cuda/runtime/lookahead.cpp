#include "ops/cuda/runtime/lookahead.h"

namespace outrider::ops::cuda {

RangePrefetch Lookahead::take_prefetch(const Card& card) {
  constexpr int kShareOfL2 = 5;
  const MainWeights next = next_weights();
  const int kilobytes = card.has_pdl ? card.l2_bytes / kShareOfL2 / (card.sm_count * kStreamWarps << 10) : 0;
  const int skipped = next.early_bytes + prefetched_bytes_;
  prefetched_bytes_ += kilobytes * kStreamWarps << 10;
  return {next, skipped, kilobytes << 10, kilobytes * card.cycles_per_kilobyte};
}

}  // namespace outrider::ops::cuda
