// The mixture of experts of a tree step, in three launches: the router with the shared expert's gate and up; the routed
// gate and up; and down with the weighted sum. With many rows, top-k gets a launch of its own after the router.
#include "ops/cuda/experts/tree.cuh"

#include "ops/cuda/matmul/gemm.h"
#include "ops/cuda/offload/expert_cache.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/shards/experts.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kRowsChosenInPlace = 8;
constexpr int kChooserWarps = 4;

struct ChooseArguments {
  const StepData* step;
  const float* logits;
  int experts;
  int active;
  Chosen* chosen;
};

// A warp runs top-k and the softmax for one row.
__global__ void __launch_bounds__(kChooserWarps* kWarp)
    choose_experts_kernel(const __grid_constant__ ChooseArguments a) {
  pdl_trigger();
  const int row = block_index() * kChooserWarps + warp_index();
  const bool real = row < a.step->counts.rows;
  pdl_wait();
  if (!real) return;
  const float* logits = a.logits + row * logit_stride(a.experts);
  const int expert = choose_experts(logits, a.experts, a.active);
  const float weight = expert_weight(logits, a.experts, a.active, expert);
  if (lane_index() <= a.active) a.chosen[row * (a.active + 1) + lane_index()] = {expert, weight};
}

const Chosen* choose_ahead(Context& context, const Experts& op, const float* logits) {
  const int rows = context.size.rows;
  if (rows <= kRowsChosenInPlace || places_experts(op)) return nullptr;
  auto* chosen = context.scratch<Chosen>(Scratch::Chosen, static_cast<std::size_t>(rows) * (op.active + 1));
  context.launch(choose_experts_kernel,
                 {dim3(ceil_div(rows, kChooserWarps)), kChooserWarps * kWarp, 0, Footprint::Slight},
                 {context.step, logits, op.router.rows, op.active, chosen});
  return chosen;
}

QuantSlab* scratch_quants(Context& context, Scratch use, int rows, int width) {
  return context.scratch<QuantSlab>(use, static_cast<std::size_t>(rows) * quant_stride(width));
}

}  // namespace

void experts_tree(Context& context, const Experts& op, ExpertCache& cache) {
  const int rows = context.size.rows;
  const int experts = op.router.rows;
  const int choices = rows * (op.active + 1);
  const int hidden = op.routed.gate.rows;
  const Operand& in = op.input();
  const int stride = logit_stride(experts);
  auto* logits = context.scratch<float>(Scratch::RouterLogits, static_cast<std::size_t>(rows) * stride);
  const Operand shared_hidden = context.scratch_operand(Scratch::SharedHidden, rows, op.shared.gate.rows);
  const QuantiseJob quantise{op.in_norm, scratch_quants(context, Scratch::InputQuants, rows, in.width),
                             context.scratch<float>(Scratch::InputScales, rows)};
  GemmGroup work{.in = in,
                 .rows = rows,
                 .count = 3,
                 .gemms = {Gemm{.weights = Tiles(op.router), .out = logits, .out_stride = stride},
                           Gemm{.weights = Tiles(op.shared_gate), .out = logits + experts, .out_stride = stride},
                           Gemm{Epilogue::Gated, Tiles(op.shared.gate), Tiles(op.shared.up), shared_hidden.data,
                                operand_stride(shared_hidden.width)}},
                 .residual = op.residual,
                 .quantise = quantise};
  const NextRouter next_router = cache.next_router(context, op);
  if (next_router.logits != nullptr) {
    work.gemms[work.count++] = {.weights = next_router.router, .out = next_router.logits, .out_stride = kMaxExperts};
  }
  launch_gemms(context, work);
  const Chosen* chosen = choose_ahead(context, op, logits);

  const RoutedTiles routed =
      cache.bring(context, op, {.logits = logits, .quants = quantise.quants, .next_logits = next_router.logits});
  const ExpertArguments arguments{.step = context.step,
                                  .routing = {rows, experts, op.active},
                                  .logits = logits,
                                  .chosen = chosen,
                                  .gate = routed.gate,
                                  .up = routed.up,
                                  .down = routed.down,
                                  .shared_down = Tiles(op.shared.down),
                                  .gate_slots = routed.slots[0],
                                  .up_slots = routed.slots[1],
                                  .down_slots = routed.slots[2],
                                  .cpu_jobs = routed.cpu_jobs,
                                  .host_wait = context.host_wait,
                                  .stamp = context.new_stamp(),
                                  .input = {in, quantise.quants},
                                  .deferred_scales = quantise.deferred_scales,
                                  .hidden = {context.scratch_operand(Scratch::Hidden, choices, hidden),
                                             scratch_quants(context, Scratch::HiddenQuants, choices, hidden)},
                                  .shared_hidden = shared_hidden,
                                  .residual = op.residual,
                                  .out = op.out};
  Experts planned = op;
  if (routed.far_apart) planned.crossovers.gate_up_rows = planned.crossovers.down_rows = 0;
  if (op.ranks != nullptr) return finish_expert_shard(context, planned, arguments);
  launch_gate_up(context, arguments, plan_gate_up(context.card, planned, rows));
  launch_down(context, arguments, plan_down(context.card, planned, rows));
}

}  // namespace outrider::ops::cuda
