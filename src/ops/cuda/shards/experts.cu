#include "ops/cuda/shards/experts.h"

#include <algorithm>

#include "ops/cuda/experts/tree.cuh"
#include "ops/cuda/shards/exchange.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChoicesAtOnce = 8192;  // bounds the scratch memory of a long prefill

struct JoinQuantsArguments {
  const QuantSlab* parts;
  int part;  // in columns
  QuantSlab* whole;
  int width;
};

// A block takes one choice. A part may be an odd number of blocks, so four threads move each half of a slab.
__global__ void __launch_bounds__(kThreads) join_quants_kernel(const __grid_constant__ JoinQuantsArguments a) {
  pdl_trigger();
  pdl_wait();
  const int choice = block_index();
  for (int column = 8 * thread_index(); column < a.width; column += 8 * kThreads) {
    const int own = column % a.part;
    const QuantSlab& from = a.parts[(column / a.part * gridDim.x + choice) * quant_stride(a.part) + own / kSlab];
    QuantSlab& to = a.whole[choice * quant_stride(a.width) + column / kSlab];
    const int from_block = own / kInputBlock % 2;
    const int to_block = column / kInputBlock % 2;
    const int octet = column / 8 % 4;
    at<uint2>(&to.quants[16 * octet + 8 * to_block]) = at<uint2>(&from.quants[16 * octet + 8 * from_block]);
    if (octet == 0) to.blocks[to_block] = from.blocks[from_block];
  }
}

ExpertInput whole_hidden(Context& context, const Experts& op, const ExpertInput& own) {
  const int choices = context.size.rows * (op.active + 1);
  const int width = op.routed.down.columns;
  if (!is_quantised(op.routed.down.type)) return {gather_operand(context, *op.ranks, own.halves, choices, width, 1)};
  const Parts parts(context, *op.ranks, choices, quant_stride(own.halves.width) * static_cast<int>(sizeof(QuantSlab)));
  parts.gather(own.quants);
  auto* whole = context.scratch<QuantSlab>(Scratch::GatheredQuants, std::size_t{1} * choices * quant_stride(width));
  context.launch(join_quants_kernel, {dim3(choices), kThreads, 0, Footprint::Slight},
                 {reinterpret_cast<const QuantSlab*>(parts.data), own.halves.width, whole, width});
  return {{.width = width}, whole};
}

void finish_cut(Context& context, const Experts& op, ExpertArguments a) {
  Collectives& ranks = *op.ranks;
  const int width = op.router.columns;
  launch_gate_up(context, a, plan_gate_up(context.card, op, context.size.rows));
  a.hidden = whole_hidden(context, op, a.hidden);
  if (context.size.rows == 1) {
    if (op.out != nullptr) a.out += first_output(op.routed.down, &ranks);
    if (op.out == nullptr) a.residual = own_columns(op.residual, ranks);
    launch_down(context, a, plan_down(context.card, op, context.size.rows));
    return op.out != nullptr ? gather_in_place(op.out, width, ranks) : gather_in_place(op.residual, ranks);
  }
  const Parts sums(context, ranks, context.size.rows, op.routed.down.rows * static_cast<int>(sizeof(float)));
  a.out = sums.own<float>();
  launch_down(context, a, plan_down(context.card, op, context.size.rows));
  sums.gather();
  if (op.out == nullptr) return add_parts(context, sums, op.residual, false);
  join_parts(context, sums, {op.out, sums.stride * sums.count, sums.stride * sums.count, sums.stride});
}

struct PlacedArguments {
  const StepData* step;
  const float* logits;
  int experts, active;
  int first_expert, own_experts;
  Chosen* all;
  Chosen* own;           // with this rank's numbers for its experts, and -1 for the others'
  const float* results;  // of each rank in turn, as the down kernel spills them
  int rank_floats;
  int width;
  Residual residual;
  float* out;
};

// A warp runs top-k and the softmax for one row.
__global__ void __launch_bounds__(kThreads) choose_own_kernel(const __grid_constant__ PlacedArguments a) {
  pdl_trigger();
  const int row = block_index() * (kThreads / kWarp) + warp_index();
  const bool real = row < a.step->counts.rows;
  pdl_wait();
  if (!real) return;
  const float* logits = a.logits + row * logit_stride(a.experts);
  const int expert = choose_experts(logits, a.experts, a.active);
  const float weight = expert_weight(logits, a.experts, a.active, expert);
  if (lane_index() > a.active) return;
  const int choice = row * (a.active + 1) + lane_index();
  const int own = expert - a.first_expert;
  a.all[choice] = {expert, weight};
  a.own[choice] = {own >= 0 && own < a.own_experts ? own : -1, weight};
}

// The grid is rows by columns. It adds as the down kernel does. Every rank has the shared expert's result.
__global__ void __launch_bounds__(kThreads) sum_placed_kernel(const __grid_constant__ PlacedArguments a) {
  pdl_trigger();
  const int rows = a.step->counts.rows;
  const int row = block_index();
  const int column = static_cast<int>(blockIdx.y) * kThreads + thread_index();
  pdl_wait();
  if (row >= rows || column >= a.width) return;
  const float* results = a.results + column / kTileRows * rows * (a.active + 2) * kTileRows + column % kTileRows;
  float sum = 0;
#pragma unroll 9
  for (int k = 0; k <= a.active; ++k) {
    const int choice = row * (a.active + 1) + k;
    const Chosen chosen = a.all[choice];
    const std::size_t rank = (k < a.active ? chosen.expert : a.first_expert) / a.own_experts;
    sum = fmaf(chosen.weight, results[rank * a.rank_floats + choice * kTileRows], sum);
  }
  if (a.out != nullptr) {
    a.out[row * a.width + column] = sum;
  } else {
    store_residual(a.residual, row, column, a.residual.values[row * a.width + column] + sum, a.residual.norm[column],
                   true);
  }
}

// The full-occupancy kernels take choices from memory, and the down kernel can leave its results there.
void finish_placed(Context& context, const Experts& op, ExpertArguments a) {
  const int rows = context.size.rows;
  const int choices = rows * (op.active + 1);
  const int width = op.router.columns;
  const Parts results(context, *op.ranks, choices + rows, width * static_cast<int>(sizeof(float)));
  auto* chosen = context.scratch<Chosen>(Scratch::Chosen, std::size_t{2} * choices);
  const PlacedArguments placed{.step = context.step,
                               .logits = a.logits,
                               .experts = op.router.rows,
                               .active = op.active,
                               .first_expert = first_expert(op),
                               .own_experts = op.routed.gate.count,
                               .all = chosen,
                               .own = chosen + choices,
                               .results = reinterpret_cast<const float*>(results.data),
                               .rank_floats = results.rows * width,
                               .width = width,
                               .residual = op.residual,
                               .out = op.out};
  context.launch(choose_own_kernel, {dim3(ceil_div(rows, kThreads / kWarp)), kThreads, 0, Footprint::Slight}, placed);
  a.routing = {rows, placed.own_experts, op.active};
  a.chosen = placed.own;
  a.spilled_results = context.scratch<float>(Scratch::ExpertResults, placed.rank_floats);
  a.out = results.own<float>();  // the kernel's own sum lacks the other ranks' experts, and is overwritten
  Experts full = op;
  full.crossovers.gate_up_rows = full.crossovers.down_rows = 0;
  launch_gate_up(context, a, plan_gate_up(context.card, full, rows));
  launch_down(context, a, plan_down(context.card, full, rows));
  results.gather(a.spilled_results);
  context.launch(sum_placed_kernel, {dim3(rows, ceil_div(width, kThreads)), kThreads, 0, Footprint::Slight}, placed);
}

struct ByChoiceArguments {
  const Choice* choices;
  int active;
  int first;        // of the routed choices that travel now
  int own_experts;  // 0 if every rank has some columns of every row
  int rank;
  uint4* by_place;
  int stride;
  uint4* parts;
  int part;
};

// Places differ between ranks, so rows travel in the order of the choices. The grid is choices by the ranks that they
// come from.
template <bool Arrived>
__global__ void __launch_bounds__(kThreads) by_choice_kernel(const __grid_constant__ ByChoiceArguments a) {
  pdl_wait();
  pdl_trigger();
  const int index = a.first + block_index();
  const Choice choice = a.choices[index + index / a.active];
  const int rank = Arrived ? static_cast<int>(blockIdx.y) : a.rank;
  if ((Arrived && rank == a.rank) || (a.own_experts > 0 && choice.expert / a.own_experts != rank)) return;
  uint4* row = a.by_place + static_cast<std::size_t>(choice.place) * a.stride + (a.own_experts > 0 ? 0 : rank * a.part);
  uint4* sent = a.parts + (static_cast<std::size_t>(rank) * gridDim.x + block_index()) * a.part;
  for (int i = thread_index(); i < a.part; i += kThreads) (Arrived ? row : sent)[i] = (Arrived ? sent : row)[i];
}

// `stride` and `part` count FP16 values.
void gather_by_choice(Context& context, const Experts& op, const Choice* choices, void* by_place, int stride,
                      int part) {
  constexpr int kHalves = sizeof(uint4) / sizeof(half);
  const int total = context.size.rows * op.active;
  for (int first = 0; first < total; first += kChoicesAtOnce) {
    const Parts parts(context, *op.ranks, std::min(kChoicesAtOnce, total - first),
                      part * static_cast<int>(sizeof(half)));
    const ByChoiceArguments a{.choices = choices,
                              .active = op.active,
                              .first = first,
                              .own_experts = places_experts(op) ? op.routed.gate.count : 0,
                              .rank = op.ranks->rank(),
                              .by_place = static_cast<uint4*>(by_place),
                              .stride = stride / kHalves,
                              .parts = reinterpret_cast<uint4*>(parts.data),
                              .part = part / kHalves};
    context.launch(by_choice_kernel<false>, {dim3(parts.rows), kThreads}, a);
    parts.gather();
    context.launch(by_choice_kernel<true>, {dim3(parts.rows, parts.count), kThreads}, a);
  }
}

}  // namespace

void finish_expert_shard(Context& context, const Experts& op, ExpertArguments arguments) {
  cuts_experts(op) ? finish_cut(context, op, arguments) : finish_placed(context, op, arguments);
}

void gather_hidden(Context& context, const Experts& op, const Choice* choices, const Operand& hidden) {
  gather_by_choice(context, op, choices, hidden.data, operand_stride(hidden.width), op.routed.gate.rows);
}

void gather_results(Context& context, const Experts& op, const Choice* choices, void* results) {
  gather_by_choice(context, op, choices, results, op.router.columns, op.router.columns);
}

}  // namespace outrider::ops::cuda
