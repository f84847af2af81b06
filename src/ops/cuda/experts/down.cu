// The down projections of a tree step's routed and shared experts. Their results are FP32 [choice][16 columns] in a
// block's shared memory. The block adds them to the residual in top-k order, with any that the CPU computed.
#include "ops/cuda/experts/tree.cuh"
#include "ops/cuda/primitives/host_wait.cuh"
#include "ops/offload/cache_policy.h"

namespace outrider::ops::cuda {
namespace {

// Stores this lane's results for its two rows of the group. `choice_of` gives each row's choice, or -1 for none.
template <bool Single>
OUTRIDER_DEVICE void store_results(float* results, const Sums& sums, auto&& choice_of) {
  const int lane = lane_not_hoisted();
  for_each_place<Single>(sums, lane, [&](int place, float first, float second) {
    const int choice = choice_of(place);
    if (choice < 0) return;
    results[choice * kTileRows + lane / 4] = first;
    results[choice * kTileRows + lane / 4 + 8] = second;
  });
}

OUTRIDER_DEVICE std::uint32_t acquire_from_host(const std::uint32_t& word) {
  std::uint32_t value = 0;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
  return value;
}

// Reads of one host address cross PCIe one at a time, so only the first block to arrive polls the host.
OUTRIDER_DEVICE void wait_for_cpu_job(const CpuJobLink& link, const HostWait& wait) {
  CpuJobRecord& record = *link.record;
  const std::uint32_t seqno = record.seqno;
  if (atomicExch(&record.watched_seqno, seqno) == seqno) {
    while (acquire(record.done_seqno) != seqno) {
    }
    return;
  }
  const int polls = wait_for_host(wait, [&] { return acquire_from_host(link.cpu_job->done_seqno) == seqno; });
  release(record.done_seqno, seqno);
  *link.cpu_share = share_after_cpu_job(*link.cpu_share, polls);
}

// Waits for the experts that the CPU took, and puts its results in their places.
OUTRIDER_DEVICE void collect_cpu_job(const ExpertArguments& a, int tile, float* results) {
  const CpuJobRecord& record = *a.cpu_jobs.record;
  const int count = record.count;
  if (count == 0) return;
  if (thread_index() == 0) wait_for_cpu_job(a.cpu_jobs, a.host_wait);
  __syncthreads();
#pragma unroll 1
  for (int i = thread_index(); i < count * kTileRows; i += thread_count()) {
    const int item = i / kTileRows;
    results[record.choices[item] * kTileRows + i % kTileRows] =
        __ldcv(a.cpu_jobs.results + item * a.down.rows + tile * kTileRows + i % kTileRows);
  }
  __syncthreads();
}

// A block owns one tile of the residual's columns, and its warps share out the groups. `Single` means one row.
template <bool HalfOccupancy, bool Single, bool AllTypes = false>
__global__ void __launch_bounds__(kStreamWarps* kWarp, HalfOccupancy ? kHalfOccupancyBlocks : 1)
    down_kernel(const __grid_constant__ ExpertArguments a) {
  touch_arguments(a);
  pdl_trigger();
  const int tile = block_index();
  if (tile >= a.down.tiles) return pdl_wait();
  await_routing(a);
  const Routing routing(a.routing);

  const int rows = Single ? 1 : a.step->counts.rows;
  const int active = a.routing.active;
  const int warp = warp_index();
  open_ring(a.ring, warp);
  auto* norms = reinterpret_cast<float*>(dynamic_shared() + a.routing.end);
  if (thread_index() < kTileRows / 4 && a.out == nullptr)
    cp_async(&norms[4 * thread_index()], a.residual.norm + tile * kTileRows + 4 * thread_index());
  float* results = !HalfOccupancy && a.spilled_results != nullptr
                       ? a.spilled_results + tile * (routing.choice(rows, 0) + rows) * kTileRows
                       : norms + kTileRows;

  if (warp == kStreamWarps - 1) prefetch(a.shared_down.tile(tile), a.shared_down.tile_bytes());
  const Entry entry(Slice{a.down.chunks});
  const int groups = group_rows<HalfOccupancy>(a, routing, rows, true);

  // The shared expert needs nothing from the gate/up kernel. The last warps take it, as the likeliest to be idle.
  with_type<AllTypes, kQuickDenseType>(a.shared_down.type, [&](auto tag) {
    const int first_row = (kStreamWarps - 1 - warp) * kGroupRows;
    const int count = ceil_div(rows - first_row, kStreamWarps * kGroupRows);
    if (count <= 0) return;
    const Slice slice{a.shared_down.chunks};
    const auto row_of = [&](int item, int place) { return first_row + item * kStreamWarps * kGroupRows + place; };
    auto stream = start_stream(tag, a.ring, warp,
                               chunks_of<HalfOccupancy>(a, a.shared_down, warp, slice, Entry(slice), count,
                                                        [&](int /*item*/) { return tile; }));
    multiply_items<false, true>(
        stream, slice, count, {a.shared_hidden},
        [&](int item, int place) { return min(row_of(item, place), rows - 1); },
        [](int /*item*/, int /*place*/) { return true; },
        [&](int item, const std::array<Sums, 1>& sums) {
          store_results<Single>(results, sums[0], [&](int place) {
            return row_of(item, place) < rows ? routing.choice(row_of(item, place), active) : -1;
          });
        });
    reopen_ring(a.ring, warp);
  });
  with_type<AllTypes, kQuickExpertType>(a.down.type, [&](auto tag) {
    const int count = ceil_div(groups - warp, kStreamWarps);
    const Slice slice{a.down.chunks};
    auto stream =
        start_stream(tag, a.ring, warp, chunks_of<HalfOccupancy>(a, a.down, warp, slice, entry, count, [&](int item) {
                       return a.down_slots.of(routing.expert(warp + item * kStreamWarps)) * a.down.tiles + tile;
                     }));
    // The old residual is parked after the results.
    const int late_thread = (kStreamWarps * kWarp - 1 - kWarp - thread_index()) & (kStreamWarps * kWarp - 1);
#pragma unroll 1
    for (int i = 4 * late_thread; i < rows * kTileRows && a.out == nullptr; i += 4 * kStreamWarps * kWarp) {
      at<float4>(&results[routing.choice(rows, 0) * kTileRows + i]) =
          at<float4>(&a.residual.values[i / kTileRows * a.down.rows + tile * kTileRows + i % kTileRows]);
    }
    if (chooses_for_itself<HalfOccupancy>(a))
      routing.weigh(a.logits, rows, (kStreamWarps - 3 - warp) & (kStreamWarps - 1));
    pdl_wait();
    multiply_items<is_quantised(decltype(tag)::kType), HalfOccupancy>(
        stream, slice, count, a.hidden,
        [&](int item, int place) { return routing.member(warp + item * kStreamWarps, place).choice; },
        [&](int item, int place) { return !Single && routing.has_member(warp + item * kStreamWarps, place); },
        [&](int item, const std::array<Sums, 1>& sums) {
          store_results<Single>(results, sums[0], [&](int place) {
            const Routing::Member member = routing.member(warp + item * kStreamWarps, place);
            return member.present ? member.choice : -1;
          });
        });
  });
  cp_async_commit();
  cp_async_wait<0>();
  __syncthreads();
  if (a.cpu_jobs.record != nullptr) collect_cpu_job(a, tile, results);

#pragma unroll 1
  for (int i = thread_index(); i < round_up(rows * kTileRows, kWarp); i += thread_count()) {
    const int row = min(i / kTileRows, rows - 1);
    const int column = i % kTileRows;
    float sum = 0;
#pragma unroll 9
    for (int choice = routing.choice(row, 0); choice < routing.choice(row + 1, 0); ++choice) {
      sum = fmaf(routing.weights()[choice], results[choice * kTileRows + column], sum);
    }
    if (a.out != nullptr) {
      if (i < rows * kTileRows) a.out[row * a.down.rows + tile * kTileRows + column] = sum;
      continue;
    }
    const float old = results[(routing.choice(rows, 0) + row) * kTileRows + column];
    store_residual(a.residual, row, tile * kTileRows + column, old + sum, norms[column], i < rows * kTileRows);
  }
}

}  // namespace

void launch_down(Context& context, ExpertArguments a, const ExpertLaunch& plan) {
  if (const std::size_t bytes = static_cast<std::size_t>(a.down.tiles) * plan.spilled_bytes; bytes > 0) {
    a.spilled_results = reinterpret_cast<float*>(context.scratch<std::byte>(Scratch::ExpertResults, bytes));
  }
  const Grid grid = lay_out(plan, a);
  if (plan.generic) return context.launch(down_kernel<false, false, true>, grid, a);
  if (plan.half_occupancy && context.size.rows == 1) return context.launch(down_kernel<true, true>, grid, a);
  context.launch(plan.half_occupancy ? down_kernel<true, false> : down_kernel<false, false>, grid, a);
}

}  // namespace outrider::ops::cuda
