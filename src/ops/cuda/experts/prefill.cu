// The mixture of experts in prefill. Choices are sorted by expert, go through grouped GEMMs with FP16 results, and are
// added to the residual in top-k order. Atomics decide a choice's place among its expert's rows, which changes no bit.
#include <algorithm>

#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/matmul/prefill_gemm.cuh"
#include "ops/cuda/offload/expert_cache.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kChoiceWarps = 8;
constexpr int kSortThreads = 1024;
constexpr int kSumThreads = kPrefillNormThreads;

struct Choice {
  int expert;
  int place;  // among the expert's rows at first, then among all
  float weight;
};

struct Assignments {
  int rows, experts, active;
  int run_rows, run_count;
  int short_run_count;  // an expert's last few rows make a short run, unless this is 0
  const float* logits;
  int* counts;  // zero between steps
  int* first_places;
  Choice* choices;  // [rows, active + 1]; the last is the shared expert
  int* sources;
  RowRun* runs;  // the short ones follow the others
  const half* results;
  Residual residual;
};

__global__ void choose_kernel(const __grid_constant__ Assignments a) {
  pdl_wait();
  pdl_trigger();
  const int row = block_index() * kChoiceWarps + warp_index();
  if (row >= a.rows) return;
  const int k = lane_index();
  const float* logits = a.logits + row * logit_stride(a.experts);
  const int expert = choose_experts(logits, a.experts, a.active);
  const float weight = expert_weight(logits, a.experts, a.active, expert);
  if (k > a.active) return;
  const int place = k < a.active ? atomicAdd(&a.counts[expert], 1) : a.rows * a.active + row;
  a.choices[row * (a.active + 1) + k] = {k < a.active ? expert : -1, place, weight};
}

__global__ void __launch_bounds__(kSortThreads) sort_kernel(const __grid_constant__ Assignments a) {
  __shared__ std::array<int3, kWarp> totals;
  pdl_wait();
  pdl_trigger();
  const int expert = thread_index();
  const int lane = lane_index();
  const int count = expert < a.experts ? a.counts[expert] : 0;
  const int rest = count % a.run_rows;
  const int shorts = a.short_run_count > 0 && rest > 0 && rest <= kShortRun ? 1 : 0;
  const int runs = ceil_div(count, a.run_rows) - shorts;
  const int3 through{running_sum(count), running_sum(runs), running_sum(shorts)};
  const int warp = warp_index();
  if (lane == kWarp - 1) totals[warp] = through;
  __syncthreads();
  const bool before = lane < warp;
  const int first_place = __reduce_add_sync(kAllLanes, before ? totals[lane].x : 0) + through.x - count;
  const int first_run = __reduce_add_sync(kAllLanes, before ? totals[lane].y : 0) + through.y - runs;
  const int used_runs = __reduce_add_sync(kAllLanes, totals[lane].y);
  const int short_run = __reduce_add_sync(kAllLanes, before ? totals[lane].z : 0) + through.z - shorts;
  const int used_shorts = __reduce_add_sync(kAllLanes, totals[lane].z);
  if (expert < a.experts) {
    a.counts[expert] = 0;
    a.first_places[expert] = first_place;
  }
  for (int i = 0; i < runs; ++i) {
    a.runs[first_run + i] = {expert, first_place + i * a.run_rows, min(a.run_rows, count - i * a.run_rows)};
  }
  for (int i = used_runs + thread_index(); i < a.run_count; i += kSortThreads) a.runs[i] = {};
  if (shorts > 0) a.runs[a.run_count + short_run] = {expert, first_place + count - rest, rest};
  for (int i = used_shorts + thread_index(); i < a.short_run_count; i += kSortThreads) a.runs[a.run_count + i] = {};
}

__global__ void place_kernel(const __grid_constant__ Assignments a) {
  pdl_wait();
  pdl_trigger();
  const int index = block_index() * thread_count() + thread_index();
  if (index >= a.rows * (a.active + 1) || a.choices[index].expert < 0) return;
  Choice& choice = a.choices[index];
  choice.place += a.first_places[choice.expert];
  a.sources[choice.place] = index / (a.active + 1);
}

__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ Assignments a) {
  __shared__ std::array<Choice, kMaxActiveExperts + 1> choices;
  pdl_wait();
  pdl_trigger();
  const int row = block_index();
  const int width = a.residual.normed.width;
  if (thread_index() <= a.active) choices[thread_index()] = a.choices[row * (a.active + 1) + thread_index()];
  __syncthreads();
  for (int column = 4 * thread_index(); column < width; column += 4 * kSumThreads) {
    auto& x = at<float4>(a.residual.values + row * width + column);
    const float4 old = x;
    float4 sum{};
#pragma unroll 9
    for (int k = 0; k <= a.active; ++k) {
      const half* result = a.results + static_cast<std::size_t>(choices[k].place) * width;
      const float2 low = __half22float2(at<half2>(result + prefill_column(column)));
      const float2 high = __half22float2(at<half2>(result + prefill_column(column + 2)));
      const float p = choices[k].weight;
      sum = {fmaf(p, low.x, sum.x), fmaf(p, low.y, sum.y), fmaf(p, high.x, sum.z), fmaf(p, high.y, sum.w)};
    }
    x = {old.x + sum.x, old.y + sum.y, old.z + sum.z, old.w + sum.w};
  }
  prefill_rms_norm_row(a.residual, row);
}

Assignments reserve_assignments(Context& context, const Experts& op) {
  const int rows = context.size.rows;
  const int experts = op.router.rows;
  const int places = rows * op.active;
  const auto takes_short = [&](const Matrix& matrix) { return has_short_runs(context.card, matrix.type); };
  const bool shorts = takes_short(op.routed.gate) && takes_short(op.routed.up) && takes_short(op.routed.down);
  const int run_rows = places / experts > (shorts ? 60 : 96) ? 128 : 64;
  const int run_count = std::min(shorts ? places / (kShortRun + 1) : places, experts + places / run_rows);
  const int choices = rows * (op.active + 1);
  // This allows for the shortest runs, so that the scratch memory of a longer step serves any shorter one.
  const int most_runs = 2 * experts + places / 64;
  int* memory = context.scratch<int>(Scratch::Assignments, 2 * kMaxExperts + 3 * choices + places + 3 * most_runs);
  int* sources = memory + 2 * kMaxExperts + 3 * choices;
  return {.rows = rows,
          .experts = experts,
          .active = op.active,
          .run_rows = run_rows,
          .run_count = run_count,
          .short_run_count = shorts ? std::min(places, experts) : 0,
          .counts = memory,
          .first_places = memory + kMaxExperts,
          .choices = reinterpret_cast<Choice*>(memory + 2 * kMaxExperts),
          .sources = sources,
          .runs = reinterpret_cast<RowRun*>(sources + places),
          .residual = op.residual};
}

}  // namespace

void experts_prefill(Context& context, const Experts& op, ExpertCache& cache) {
  Assignments a = reserve_assignments(context, op);
  const Operand& in = op.residual.normed;
  const std::size_t rows = a.rows;
  const std::size_t places = rows * op.active;
  const int stride = logit_stride(a.experts);
  auto* logits = context.scratch<float>(Scratch::RouterLogits, rows * stride);
  auto* results = context.scratch<half>(Scratch::ExpertResults, (places + rows) * in.width);
  const Operand hidden = context.scratch_operand(Scratch::Hidden, places, op.routed.gate.rows);
  const Operand shared_hidden = context.scratch_operand(Scratch::SharedHidden, rows, op.shared.gate.rows);
  a.logits = logits;
  a.results = results;

  launch_dense(context, {.weights = Tiles(op.router), .in = in, .out = logits, .out_stride = stride});
  launch_dense(context, {.weights = Tiles(op.shared_gate),
                         .in = in,
                         .out = logits + a.experts,
                         .out_stride = stride,
                         .beside_previous = true});
  project_prefill(context, ProjectGated{in, op.shared.gate, op.shared.up, shared_hidden});
  launch_dense(context, {Tiles(op.shared.down), shared_hidden, Store::Halves, results + places * in.width, in.width});
  context.launch(choose_kernel, {dim3(ceil_div(a.rows, kChoiceWarps)), kChoiceWarps * kWarp}, a);
  const RoutedTiles routed = cache.bring(context, op, {.counts = a.counts});
  context.launch(sort_kernel, {1, kSortThreads}, a);
  context.launch(place_kernel, {dim3(ceil_div(a.rows * (op.active + 1), kSumThreads)), kSumThreads}, a);

  const auto by_expert = [&](const Tiles& weights, int matrix, const Operand& from, const int* sources, Store store,
                             void* out, int out_stride) {
    cache.multiply(context, routed, matrix, [&] {
      PrefillGemm gemm{weights, from, store, out, out_stride, 0, a.runs, sources, routed.slots[matrix]};
      gemm.beside_previous = store == Store::Gate;
      for (const auto [run_rows, count] : {int2{a.run_rows, a.run_count}, {kShortRun, a.short_run_count}}) {
        if (count == 0) continue;
        launch_prefill_gemm(context, gemm, run_rows, count);
        gemm.runs += count;
        gemm.beside_previous = true;
      }
    });
  };
  by_expert(routed.gate, 0, in, a.sources, Store::Halves, hidden.data, operand_stride(hidden.width));
  by_expert(routed.up, 1, in, a.sources, Store::Gate, hidden.data, operand_stride(hidden.width));
  by_expert(routed.down, 2, hidden, nullptr, Store::Halves, results, in.width);
  context.launch(sum_kernel, {dim3(a.rows), kSumThreads}, a);
}

}  // namespace outrider::ops::cuda
