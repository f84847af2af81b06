// The mixture of experts in prefill. Choices are sorted by expert, go through grouped GEMMs with FP16 results, and are
// added to the residual in top-k order. Atomics decide a choice's place among its expert's rows, which changes no bit.
#include <algorithm>

#include "ops/cuda/experts/routing.cuh"
#include "ops/cuda/matmul/prefill_gemm.h"
#include "ops/cuda/offload/expert_cache.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/shards/exchange.h"
#include "ops/cuda/shards/experts.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kChoiceWarps = 8;
constexpr int kRunUnit = 32;  // an expert's runs are multiples of this many rows, but for its last
constexpr int kSumThreads = kPrefillNormThreads;
constexpr int kSumBatch = 9;  // results that a thread loads at once
constexpr int kCounters = kMaxExperts + kExpertMatrices;

struct Assignments {
  int rows, experts, active;
  int first_expert, own_experts;  // only these get runs; other ranks may have the rest
  int run_rows, run_count;
  const float* logits;
  int* counts;      // of each expert's rows, and then of each matrix's jobs taken; zero between steps
  Choice* choices;  // [rows, active + 1]; the last is the shared expert
  int* sources;
  RowRun* runs;
  const half* results;
  int width;
  Residual residual;
  float* out;  // see Experts::out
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

// Every block finds where each expert's rows start, and moves its own choices there. The first also lists the runs.
__global__ void __launch_bounds__(kMaxExperts) sort_kernel(const __grid_constant__ Assignments a) {
  __shared__ std::array<int2, kMaxExperts / kWarp> totals;
  __shared__ std::array<int, kMaxExperts> first_places;
  pdl_wait();
  pdl_trigger();
  const int expert = thread_index();
  const int lane = lane_index();
  const int warp = warp_index();
  const int index = block_index() * kMaxExperts + thread_index();
  const Choice choice = index < a.rows * (a.active + 1) ? a.choices[index] : Choice{.expert = -1};
  const int count = a.counts[expert];
  const int own = expert - a.first_expert;
  const int runs = own >= 0 && own < a.own_experts ? ceil_div(count, a.run_rows) : 0;
  const int2 through{running_sum(count), running_sum(runs)};
  if (lane == kWarp - 1) totals[warp] = through;
  __syncthreads();
  const int2 total = lane < totals.size() ? totals[lane] : int2{};
  const int first_place = __reduce_add_sync(kAllLanes, lane < warp ? total.x : 0) + through.x - count;
  const int first_run = __reduce_add_sync(kAllLanes, lane < warp ? total.y : 0) + through.y - runs;
  const int used_runs = __reduce_add_sync(kAllLanes, total.y);
  first_places[expert] = first_place;
  __syncthreads();
  if (choice.expert >= 0) {
    const int place = first_places[choice.expert] + choice.place;
    a.choices[index].place = place;
    a.sources[place] = index / (a.active + 1);
  }
  if (block_index() > 0) return;
  // A run of few rows costs as much to dequantise as a long one, so an expert's runs are of about equal length.
  for (int i = 0, done = 0; i < runs; ++i) {
    const int rows = min(round_up(ceil_div(count - done, runs - i), kRunUnit), count - done);
    a.runs[first_run + i] = {own, first_place + done, rows};
    done += rows;
  }
  for (int i = used_runs + thread_index(); i < a.run_count; i += kMaxExperts) a.runs[i] = {};
}

// A thread takes 16 bytes of each result, which are four pairs of columns, and keeps its sums in shared memory.
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ Assignments a) {
  const Residual& residual = a.residual;
  const int row = block_index();
  const int width = a.width;
  const bool adds = a.out == nullptr;
  if (adds && row == 0 && thread_index() < kWarp)
    prefetch(reinterpret_cast<const std::byte*>(residual.norm), 4 * width);
  pdl_wait();
  pdl_trigger();
  if (row == 0) {
    for (int i = thread_index(); i < kCounters; i += kSumThreads) a.counts[i] = 0;
  }
  const Choice* choices = a.choices + row * (a.active + 1);
  float* values = (adds ? residual.values : a.out) + row * width;
  auto* kept = reinterpret_cast<float2*>(dynamic_shared());
  float squares = 0;
  for (int piece = thread_index(); piece < width / 8; piece += kSumThreads) {
    std::array<float2, 4> x;
    std::array<float2, 4> sums{};
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = adds ? at<float2>(values + prefill_column(8 * piece + 2 * i)) : float2{};
    for (int first = 0; first <= a.active; first += kSumBatch) {
      std::array<uint4, kSumBatch> results;
      std::array<float, kSumBatch> weights;
#pragma unroll
      for (int k = 0; k < kSumBatch; ++k) {
        const Choice& choice = choices[min(first + k, a.active)];
        results[k] = at<uint4>(a.results + static_cast<std::size_t>(choice.place) * width + 8 * piece);
        weights[k] = first + k <= a.active ? choice.weight : 0;
      }
#pragma unroll
      for (int k = 0; k < kSumBatch; ++k) {
        const Pairs pairs{results[k].x, results[k].y, results[k].z, results[k].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = __half22float2(as_halves(pairs[i]));
          sums[i] = {fmaf(weights[k], pair.x, sums[i].x), fmaf(weights[k], pair.y, sums[i].y)};
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = {x[i].x + sums[i].x, x[i].y + sums[i].y};
      squares = fmaf(x[i].y, x[i].y, fmaf(x[i].x, x[i].x, squares));
      at<float2>(values + prefill_column(8 * piece + 2 * i)) = kept[i * width / 8 + piece] = x[i];
    }
  }
  if (!adds) return;
  const float factor = inverse_rms(block_sum(squares), width, residual.normed.epsilon);
  for (int piece = thread_index(); piece < width / 8; piece += kSumThreads) {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = kept[i * width / 8 + piece];
      const float2 weight = at<float2>(residual.norm + prefill_column(8 * piece + 2 * i));
      pairs[i] = pack_halves(x.x * factor * weight.x, x.y * factor * weight.y);
    }
    at<uint4>(operand_row(residual.normed, row) + 8 * piece) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

Assignments reserve_assignments(Context& context, const Experts& op) {
  const int rows = context.size.rows;
  const int experts = op.router.rows;
  const int places = rows * op.active;
  const int run_rows = expert_run_rows(context.card, op.routed, places / experts);
  const int choices = rows * (op.active + 1);
  // This allows for the shortest runs, so that the scratch memory of a longer step serves any shorter one.
  const int most_runs = experts + places / kRunUnit;
  int* memory = context.scratch<int>(Scratch::Assignments, kCounters + 3 * choices + places + 3 * most_runs);
  int* sources = memory + kCounters + 3 * choices;
  return {.rows = rows,
          .experts = experts,
          .active = op.active,
          .first_expert = first_expert(op),
          .own_experts = op.routed.gate.count,
          .run_rows = run_rows,
          .run_count = std::min(places, experts + places / run_rows),
          .counts = memory,
          .choices = reinterpret_cast<Choice*>(memory + kCounters),
          .sources = sources,
          .runs = reinterpret_cast<RowRun*>(sources + places),
          .width = op.router.columns,
          .residual = op.residual,
          .out = op.out};
}

PrefillGemm gate_and_up(const Operand& in, const Tiles& gate, const Tiles& up, const Operand& out) {
  return {.in = in,
          .matrices = {{{gate, out.data}, {up, out.data}}},
          .count = 2,
          .store = Store::Gated,
          .out_stride = operand_stride(out.width),
          .beside_previous = true};
}

PrefillGemm down(const Operand& in, const Tiles& weights, half* out) {
  return {.in = in, .matrices = {{{weights, out}}}, .store = Store::Halves, .out_stride = weights.rows};
}

void sum(Context& context, const Assignments& a) {
  context.launch(sum_kernel, {dim3(a.rows), kSumThreads, a.width * static_cast<int>(sizeof(float))}, a);
}

// Each rank sums its own columns. The norm has an order of its own here, so the same kernel applies it, with no
// choices.
void sum_cut(Context& context, const Experts& op, const Assignments& a) {
  const Parts sums(context, *op.ranks, a.rows, op.routed.down.rows * static_cast<int>(sizeof(float)));
  Assignments own = a;
  own.width = op.routed.down.rows;
  own.out = sums.own<float>();
  sum(context, own);
  sums.gather();
  const int row_bytes = sums.stride * sums.count;
  if (op.out != nullptr) return join_parts(context, sums, {op.out, row_bytes, row_bytes, sums.stride});
  add_parts(context, sums, op.residual, false);
  Assignments none = a;
  none.active = -1;
  sum(context, none);
}

}  // namespace

// The shared expert's gate and up run beside the router, and its down beside the routed gate and up.
void experts_prefill(Context& context, const Experts& op, ExpertCache& cache) {
  Assignments a = reserve_assignments(context, op);
  const Operand& in = op.input();
  const std::size_t rows = a.rows;
  const std::size_t places = rows * op.active;
  const int stride = logit_stride(a.experts);
  auto* logits = context.scratch<float>(Scratch::RouterLogits, rows * stride);
  auto* results = context.scratch<half>(Scratch::ExpertResults, (places + rows) * op.routed.down.rows);
  const Operand hidden = context.scratch_operand(Scratch::Hidden, places, op.routed.down.columns);
  Operand own_hidden = hidden;
  if (cuts_experts(op)) own_hidden.data += first_output(op.routed.gate, op.ranks) * sizeof(half);
  const Operand shared_hidden = context.scratch_operand(Scratch::SharedHidden, rows, op.shared.gate.rows);
  a.logits = logits;
  a.results = results;

  launch_prefill_gemm(context, {.in = in,
                                .matrices = {{{Tiles(op.router), logits}, {Tiles(op.shared_gate), logits + a.experts}}},
                                .count = 2,
                                .out_stride = stride});
  launch_prefill_gemm(context, gate_and_up(in, Tiles(op.shared.gate), Tiles(op.shared.up), shared_hidden));
  context.launch(choose_kernel, {dim3(ceil_div(a.rows, kChoiceWarps)), kChoiceWarps * kWarp}, a);
  const RoutedTiles routed = cache.bring(context, op, {.counts = a.counts});
  context.launch(sort_kernel, {dim3(ceil_div(a.rows * (op.active + 1), kMaxExperts)), kMaxExperts}, a);
  launch_prefill_gemm(context, down(shared_hidden, Tiles(op.shared.down), results + places * op.routed.down.rows));

  const auto by_expert = [&](PrefillGemm gemm, int first_matrix, const int* sources) {
    gemm.experts = {a.runs, a.run_count, a.rows * a.active, a.run_rows, sources, a.counts + kMaxExperts + first_matrix};
    for (int i = 0; i < gemm.count; ++i) gemm.matrices[i].slots = routed.slots[first_matrix + i];
    launch_prefill_gemm(context, gemm);
  };
  cache.multiply(context, routed, 0, [&] {
    cache.multiply(context, routed, 1,
                   [&] { by_expert(gate_and_up(in, routed.gate, routed.up, own_hidden), 0, a.sources); });
  });
  if (cuts_experts(op)) gather_hidden(context, op, a.choices, hidden);
  cache.multiply(context, routed, 2, [&] { by_expert(down(hidden, routed.down, results), 2, nullptr); });
  if (places_experts(op)) gather_results(context, op, a.choices, results);
  cuts_experts(op) ? sum_cut(context, op, a) : sum(context, a);
}

}  // namespace outrider::ops::cuda
