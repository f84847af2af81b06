// Computes SiLU(gate x) * (up x) for the routed experts of a tree step. K is split kExpertSplits ways, as
// expert_arithmetic.h says. The result is stored for each choice, as 8-bit quants or FP16, whichever down's type reads.
#include <algorithm>

#include "ops/cuda/experts/tree.cuh"
#include "ops/cuda/primitives/range_prefetch.cuh"

namespace outrider::ops::cuda {
namespace {

static_assert(kStreamWarps == 4 * kExpertSplits);

// One warp adds the splits of 32 hidden values of one row, applies SiLU and stores them.
OUTRIDER_DEVICE void store_hidden(const ExpertArguments& a, const float* partial, Routing::Member member, int part) {
  const int lane = lane_not_hoisted();
  const auto total = [&](int first_role, WeightType type) {
    float sum = partial[first_role * kInputBlock + lane];
#pragma unroll
    for (int i = 1; i < kExpertSplits; ++i) sum += partial[(first_role + i) * kInputBlock + lane];
    return is_quantised(type) ? sum : sum * a.deferred_scales[member.row];
  };
  const float hidden = expert_silu(total(0, a.gate.type)) * total(kExpertSplits, a.up.type);
  const int column = part * kInputBlock + lane;
  if (is_quantised(a.down.type)) {
    store_quants(a.hidden.quants + member.choice * quant_stride(a.gate.rows), column, hidden);
  } else {
    operand_row(a.hidden.halves, member.choice)[column] = to_half(hidden);
  }
}

OUTRIDER_DEVICE void prefetch_likely(const ExpertArguments& a, int warp) {
  const Tiles& weights = warp % 2 == 0 ? a.gate : a.up;
#pragma unroll 1
  for (int tile = warp / 2 * static_cast<int>(gridDim.x) + block_index(); tile < a.likely_experts * weights.tiles;
       tile += static_cast<int>(gridDim.x) * warp_count() / 2) {
    prefetch(weights.tile(tile), weights.tile_bytes());
  }
}

// A block makes the same 32 hidden columns, a `part`, for each group that falls to it. A warp has one split of one
// matrix, for one of the part's two tiles or for both. With a `Single` row the compiler drops the sorting of choices.
template <bool HalfOccupancy, bool Single, bool AllTypes = false>
__global__ void __launch_bounds__(kStreamWarps* kWarp / (HalfOccupancy ? 1 : 2),
                                  HalfOccupancy ? kHalfOccupancyBlocks : 2)
    gate_up_kernel(const __grid_constant__ ExpertArguments a) {
  constexpr int kHeight = HalfOccupancy ? 1 : 2;
  touch_arguments(a);
  auto* partials = reinterpret_cast<float*>(dynamic_shared() + a.routing.weights);
  const Routing routing(a.routing);

  const int rows = Single ? 1 : a.step->counts.rows;
  const int warp = warp_index();
  open_ring(a.ring, warp);
  const int parts = a.gate.rows / kInputBlock;
  const int part = block_index() % parts;
  const int first_group = block_index() / parts;
  const int stride = static_cast<int>(gridDim.x) / parts;
  // The first splits may be longer, and every fourth warp has the same scheduler. So up's come in another order.
  const int role = warp % kRoles ^ (warp & kExpertSplits) / 2;
  const int own_tile = warp / kRoles;
  const Tiles& weights = role < kExpertSplits ? a.gate : a.up;
  const auto slice_of = [&](WeightType type) {
    return Slice{weights.chunks, role % kExpertSplits, kExpertSplits, kExpertSplitColumns / chunk_columns(type)};
  };
  Entry entry(slice_of(weights.type));
  entry.item = not_hoisted(entry.item);
  entry.chunk = not_hoisted(entry.chunk);
  HalfOccupancy ? prefetch_range(a.next_ranges, warp) : prefetch_likely(a, warp);
  pdl_wait();
  pdl_trigger();  // not sooner, since the down kernel reads the router's results before it waits
  pass_on_routing(a, static_cast<int>(gridDim.x) - 1);  // the last block is the likeliest to be idle
  const int groups = group_rows<HalfOccupancy>(a, routing, rows, false);
  if (first_group >= stride || first_group >= groups) {
    constexpr int kLaunchNanoseconds = 2000;
    return __nanosleep(kLaunchNanoseconds);  // holds its SM until the next kernel's blocks have been placed
  }
  const int count = ceil_div(groups - first_group, stride);
  const auto group_of = [&](int item) { return first_group + item * stride; };
  with_type<AllTypes, kQuickExpertType>(weights.type, [&](auto tag) {
    constexpr WeightType kType = decltype(tag)::kType;
    const Slice slice = slice_of(kType);
    auto stream = start_stream<kHeight>(
        tag, a.ring, warp, chunks_of<HalfOccupancy>(a, weights, warp, slice, entry, count, [&](int item) {
          const SlotTable& slots = role < kExpertSplits ? a.gate_slots : a.up_slots;
          return slots.of(routing.expert(group_of(item))) * weights.tiles + 2 * part + own_tile;
        }));
    multiply_items<is_quantised(kType), HalfOccupancy>(
        stream, slice, count, a.input,
        [&](int item, int place) { return Single ? 0 : routing.member(group_of(item), place).row; },
        [&](int item, int place) { return !Single && routing.has_member(group_of(item), place); },
        [&](int item, const std::array<Sums, kHeight>& sums) {
          // A half-occupancy block keeps the sums of all its items until the end. The other uses two buffers in turn.
          float* partial = partials + (HalfOccupancy ? item : item % 2) * a.places * kPlaceFloats;
          const int lane = lane_not_hoisted();
#pragma unroll
          for (int i = 0; i < kHeight; ++i) {
            for_each_place<Single>(sums[i], lane, [&](int place, float first, float second) {
              if (HalfOccupancy && place >= a.places) return;
              float* to = partial + place * kPlaceFloats + role * kInputBlock + (own_tile + i) * kTileRows + lane / 4;
              to[0] = first;
              to[8] = second;
            });
          }
          if constexpr (!HalfOccupancy) {
            meet_block();
            const Routing::Member member = routing.member(group_of(item), warp);
            if (member.present) store_hidden(a, partial + warp * kPlaceFloats, member, not_hoisted(part));
          }
        });
  });
  if constexpr (HalfOccupancy) {
    __syncthreads();
#pragma unroll 1
    for (int i = warp; i < count * a.places; i += kStreamWarps) {
      const Routing::Member member = routing.member(group_of(i >> (__ffs(a.places) - 1)), i & (a.places - 1));
      if (member.present) store_hidden(a, partials + i * kPlaceFloats, member, part);
    }
  }
}

int likely_experts(const Context& context, const ExpertArguments& a) {
  if (context.size.rows * a.routing.active < a.routing.experts) return 0;
  const int expert_bytes = a.gate.tiles * (a.gate.tile_bytes() + a.up.tile_bytes());
  return std::min(a.routing.experts, context.card.l2_bytes / 2 / expert_bytes);
}

}  // namespace

void launch_gate_up(Context& context, ExpertArguments a, const ExpertLaunch& plan) {
  const Grid grid = lay_out(plan, a);
  if (plan.half_occupancy) a.next_ranges = context.lookahead.take_prefetch(context.card);
  a.likely_experts = likely_experts(context, a);
  if (plan.generic) return context.launch(gate_up_kernel<false, false, true>, grid, a);
  if (plan.half_occupancy && context.size.rows == 1) return context.launch(gate_up_kernel<true, true>, grid, a);
  context.launch(plan.half_occupancy ? gate_up_kernel<true, false> : gate_up_kernel<false, false>, grid, a);
}

}  // namespace outrider::ops::cuda
