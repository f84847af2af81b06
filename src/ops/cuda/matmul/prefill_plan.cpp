// Plans and launches Hopper's prefill GEMM: the block's shape, the length of a run and the depth of the rings.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "ops/cuda/matmul/prefill_wgmma.h"
#include "ops/cuda/runtime/tensor_map.h"

namespace outrider::ops::cuda {
namespace {

std::span<const PrefillMatrix> matrices_of(const PrefillGemm& gemm) {
  return std::span(gemm.matrices).first(gemm.count);
}

int launch_tiles(const PrefillMatrix& matrix) { return round_up(matrix.weights.tiles, 2); }

bool is_aligned(const PrefillGemm& gemm, const PrefillMatrix& matrix) {
  return matrix.weights.rows % 4 == 0 && gemm.out_stride % 4 == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.out) % 16 == 0;
}

bool takes(const WgmmaKernel& kernel, const PrefillGemm& gemm) {
  if (kernel.any_type) return true;
  const bool aligned =
      std::ranges::all_of(matrices_of(gemm), [&](const auto& matrix) { return is_aligned(gemm, matrix); });
  return gemm.store != Store::TimesGate && (kernel.shape.warp_tiles == 1 || aligned);
}

// Estimates a dense GEMM's time. The figures are nanoseconds, fitted on an H200 at its power limit.
double estimate(const Card& card, const PrefillGemm& gemm, const WgmmaKernel& kernel, int rows, int width) {
  constexpr double kDequantising = 80;    // a slab of four tiles
  constexpr double kWeightByte = 0.0125;  // floats are loaded more slowly than they are converted
  constexpr double kLoadingRow = 0.6;
  constexpr double kMultiplyingRow = 0.85;  // with a slab of four tiles
  constexpr double kStoringRow = 6;         // of four tiles
  constexpr double kSlabLatency = 150;      // a warpgroup that is alone on its SM cannot hide it
  const Tiles& weights = gemm.matrices[0].weights;
  const int chunk_slabs = chunk_columns(weights.type) / kSlab;
  int tiles = 0;
  for (const PrefillMatrix& matrix : matrices_of(gemm)) tiles += launch_tiles(matrix);
  const int waves = ceil_div(ceil_div(tiles, kernel.shape.tiles()) * ceil_div(rows, width), card.sm_count);
  const double fours = kernel.shape.tiles() / 4.0;
  const double unpacking = std::max(kDequantising, kWeightByte * 4 * weights.chunk_size / chunk_slabs);
  const double slab = fours * (unpacking + kMultiplyingRow * width) + kLoadingRow * width;
  const double slabs = std::max(waves * slab, kSlabLatency + width) * weights.chunks * chunk_slabs;
  return slabs * (kernel.any_type ? 1.1 : 1) + waves * fours * kStoringRow * width;
}

struct Plan {
  WgmmaKernel kernel;
  int run_rows = 0;
};

Plan plan_dense(const Card& card, const PrefillGemm& gemm, int rows) {
  Plan plan;
  double least = std::numeric_limits<double>::infinity();
  for (const WgmmaKernel& kernel : wgmma_kernels(gemm.matrices[0].weights.type)) {
    if (!takes(kernel, gemm)) continue;
    for (const int width : kernel.widths) {
      const double time = estimate(card, gemm, kernel, rows, width);
      if (time >= least) continue;
      least = time;
      plan = {kernel, width};
    }
  }
  return plan;
}

// Experts have few rows each, so blocks of many tiles serve them best.
Plan plan_experts(const PrefillGemm& gemm) {
  const std::vector<WgmmaKernel> kernels = wgmma_kernels(gemm.matrices[0].weights.type);
  const auto suits = [&](const WgmmaKernel& kernel) {
    return kernel.any_type ||
           (kernel.shape.tiles() >= 16 && kernel.widths.back() >= gemm.experts.most_rows && takes(kernel, gemm));
  };
  return {*std::ranges::find_if(kernels, suits), gemm.experts.most_rows};
}

// Gives the rings about the same reach, and returns the bytes in use.
int size_rings(WgmmaGemm& p, BlockShape shape, int shared_bytes) {
  const Tiles& weights = p.matrices[0].weights;
  const int slabs = chunk_columns(weights.type) / kSlab;
  const int weight_bytes = shape.tiles() * weights.chunk_size;
  const int row_bytes = p.run_rows * kSlabRowBytes;
  p.row_stages = p.weight_stages = 2;
  int used = shape.rows_offset() + 2 * (weight_bytes + row_bytes);
  while (true) {
    const bool weights_fit = p.weight_stages < kMostStages && used + weight_bytes <= shared_bytes;
    const bool rows_fit = p.row_stages < kMostStages && used + row_bytes <= shared_bytes;
    if (weights_fit && (!rows_fit || (p.weight_stages - 1) * slabs < p.row_stages)) {
      ++p.weight_stages;
      used += weight_bytes;
    } else if (rows_fit) {
      ++p.row_stages;
      used += row_bytes;
    } else {
      return used;
    }
  }
}

CUtensorMap map_rows(const Operand& in, int rows, int box_rows) {
  const std::array sizes{static_cast<cuuint64_t>(in.width), static_cast<cuuint64_t>(rows)};
  const std::array strides{cuuint64_t{2} * operand_stride(in.width)};
  const std::array<cuuint32_t, 2> box{kSlab, static_cast<cuuint32_t>(box_rows)};
  return map_halves(in.data, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

}  // namespace

int expert_run_rows(const Card& card, const FeedForward& routed, int mean_rows) {
  if (!card.has_wgmma) return mean_rows > 96 ? 128 : 64;
  const auto is_tuned = [](WeightType type) { return is_quantised(type) && !is_generic(type); };
  if (!is_tuned(routed.gate.type) || routed.up.type != routed.gate.type || !is_tuned(routed.down.type)) return 128;
  if (mean_rows <= 16) return 64;
  return mean_rows > 104 ? 160 : 128;
}

void launch_prefill_wgmma(Context& context, const PrefillGemm& gemm) {
  const Card& card = context.card;
  const Tiles& weights = gemm.matrices[0].weights;
  const int rows = context.size.rows;
  const bool dense = gemm.experts.runs == nullptr;
  const Plan plan = dense ? plan_dense(card, gemm, rows) : plan_experts(gemm);
  const BlockShape shape = plan.kernel.shape;
  WgmmaGemm p{.in = gemm.in,
              .store = gemm.store,
              .out_stride = gemm.out_stride,
              .experts = gemm.experts,
              .rows = rows,
              .run_rows = plan.run_rows,
              .run_count = dense ? ceil_div(rows, plan.run_rows) : gemm.experts.count,
              .slabs = weights.chunks * chunk_columns(weights.type) / kSlab,
              .box_rows = dense ? plan.run_rows : 32,
              .gathers = !dense && (gemm.experts.sources != nullptr || plan.run_rows <= 64),
              .beside_previous = gemm.beside_previous};
  int tiles = 0;
  for (const PrefillMatrix& matrix : matrices_of(gemm)) {
    p.matrices.at(p.count++) = {matrix, tiles, is_aligned(gemm, matrix)};
    tiles += launch_tiles(matrix);
  }
  p.parts = ceil_div(tiles, shape.tiles());
  if (!p.gathers) p.row_map = map_rows(gemm.in, dense ? rows : gemm.experts.rows, p.box_rows);
  if (dense) {
    const int bands = ceil_div(p.run_count, std::max(1, card.l2_bytes / 3 / (2 * p.run_rows * gemm.in.width)));
    p.band = ceil_div(p.run_count, bands);
  }
  const bool paired = shape.warpgroups == 1;
  const int shared_bytes = size_rings(p, shape, paired ? card.half_shared_bytes() : card.shared_bytes);
  const int blocks = std::min(p.parts * p.run_count, (paired ? 2 : 1) * card.sm_count);
  context.launch(plan.kernel.function, {dim3(blocks), shape.threads(), shared_bytes}, p);
}

}  // namespace outrider::ops::cuda
