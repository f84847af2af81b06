#include "ops/cuda/experts/expert_plan.h"

#include "ops/device.h"

namespace outrider::ops::cuda {
namespace {

// Short chunks take more stages, to keep as many bytes in flight.
constexpr int ring_stages(int chunk_size) { return chunk_size < chunk_bytes(WeightType::F16) ? 4 : 2; }

// Puts the chunk lists, if any, and the rings after the first `used` bytes of shared memory.
ExpertLaunch with_rings(const Card& card, ExpertLaunch plan, int used, int chunk_size, int height = 1) {
  const int stage_bytes = height * chunk_size;
  plan.lists_offset = used;
  plan.ring = fit_rings(card, round_up(used + (plan.half_occupancy ? plan.warps * kListBytes : 0), 128), plan.warps,
                        stage_bytes, ring_stages(chunk_size) * stage_bytes, plan.half_occupancy);
  return plan;
}

}  // namespace

ExpertLaunch plan_gate_up(const Card& card, const Experts& op, int rows) {
  constexpr int kPlaceBytes = kPlaceFloats * sizeof(float);
  const RoutingLayout routing(rows, op.router.rows, op.active);
  const Tiles gate(op.routed.gate);
  const Tiles up(op.routed.up);
  const int parts = gate.rows / kInputBlock;
  const int items = ceil_div(routing.max_groups, std::max(1, card.sm_count / parts));
  const int chunk_size = std::max(gate.chunk_size, up.chunk_size);
  const int length = ceil_div(op.router.columns, kExpertSplits * kExpertSplitColumns) * kExpertSplitColumns /
                     std::min(chunk_columns(gate.type), chunk_columns(up.type));
  const int places = std::clamp(rows, 2, kGroupRows);
  const bool generic = needs_all_types(gate.type, kQuickExpertType) || needs_all_types(up.type, kQuickExpertType);
  if (!generic && rows <= op.crossovers.gate_up_rows && items * length <= kListedChunks &&
      items * places * kPlaceBytes <= card.shared_bytes / 3) {
    const ExpertLaunch half{
        .half_occupancy = true, .blocks = std::max(parts, card.sm_count), .warps = kStreamWarps, .places = places};
    return with_rings(card, half, routing.weights + items * places * kPlaceBytes, chunk_size);
  }
  const ExpertLaunch full{
      .generic = generic, .blocks = std::max(parts, 2 * card.sm_count), .warps = kRoles, .places = kGroupRows};
  return with_rings(card, full, routing.weights + 2 * kGroupRows * kPlaceBytes, chunk_size, 2);
}

ExpertLaunch plan_down(const Card& card, const Experts& op, int rows) {
  constexpr int kTileBytes = kTileRows * sizeof(float);
  const RoutingLayout routing(rows, op.router.rows, op.active);
  const Tiles down(op.routed.down);
  const Tiles shared(op.shared.down);
  const int length = std::max(ceil_div(routing.max_groups, kStreamWarps) * down.chunks, 2 * shared.chunks);
  const bool generic = needs_all_types(down.type, kQuickExpertType) || needs_all_types(shared.type, kQuickDenseType);
  ExpertLaunch plan{.generic = generic,
                    .half_occupancy = !generic && rows <= op.crossovers.down_rows && length <= kListedChunks,
                    .blocks = std::max(down.tiles, card.sm_count),
                    .warps = kStreamWarps};
  const int chunk_size = std::max(down.chunk_size, shared.chunk_size);
  const int result_bytes = rows * (op.active + 2) * kTileBytes;
  const int used = routing.end + kTileBytes + result_bytes;
  if (!plan.half_occupancy && used + kStreamWarps * (2 * chunk_size + kListBytes) > card.shared_bytes) {
    plan.spilled_bytes = result_bytes;
  }
  return with_rings(card, plan, used - plan.spilled_bytes, chunk_size);
}

int most_expert_rows(const Card& card, const Experts& op, int limit) {
  int most = kMaxTreeRows;
  try {
    for (int rows = padded_rows(most + 1); rows <= limit; rows = padded_rows(rows + 1)) {
      plan_gate_up(card, op, rows);
      plan_down(card, op, rows);
      most = rows;
    }
  } catch (const TooLittleSharedMemory&) {
    return most;
  }
  return limit;
}

}  // namespace outrider::ops::cuda
