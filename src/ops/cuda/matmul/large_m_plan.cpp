// Decides whether a GEMM group takes the large-M kernel, and chooses that kernel's block shape by a cost model.
#include <algorithm>
#include <climits>

#include "ops/cuda/matmul/large_m.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kLeastRowStages = 3;
constexpr int kUsualRowStages = 4;
constexpr int kUsualChunks = 3;  // in a warp's ring
// The two extra launches pay only if each SM is spared dequantising this many weights again.
constexpr std::int64_t kLeastSaving = 180'000;

struct BlockShape {
  int groups;  // of 8 rows
  int warpgroups;

  [[nodiscard]] int rows() const { return groups * kGroupRows; }
  [[nodiscard]] int warps() const { return warpgroups * kGroupWarps; }
  [[nodiscard]] int sums_bytes() const { return warps() * groups * kGroupSumBytes; }
  [[nodiscard]] int stage_bytes(const Card& card) const {
    return stage_slabs(groups, card.has_wgmma) * rows() * kSlab * 2;
  }
};

int tiles_of(const Gemm& gemm) { return gemm.weights.tiles * matrices_of(gemm); }

int tiles_of(const GemmGroup& work) {
  int tiles = 0;
  for (const Gemm& gemm : work.all()) tiles += tiles_of(gemm);
  return tiles;
}

using SumOrders = std::array<SplitK, kMaxProjections>;

// A short matrix of one part would keep few blocks busy for long. Unless a taller one of the launch takes as long, each
// of its slices gets a block, which changes no bit (see SplitK).
SumOrders orders_of(const GemmGroup& work) {
  const bool has_long_blocks = std::ranges::any_of(work.all(), [&](const Gemm& gemm) {
    return tiles_of(gemm) > kShortMatrixTiles && split_k(gemm, work.in.width).parts == 1;
  });
  SumOrders orders;
  for (int i = 0; i < work.count; ++i) {
    SplitK& order = orders[i] = split_k(work.gemms[i], work.in.width);
    if (!has_long_blocks && order.parts == 1 && order.slices <= work.gemms[i].weights.chunks) {
      order.parts = order.slices;
    }
  }
  return orders;
}

int blocks_of(const Gemm& gemm, SplitK order, BlockShape shape) {
  return ceil_div(tiles_of(gemm), shape.warps()) * order.parts;
}

// Each warp that has a tile needs a ring of at least two chunks.
int least_rings_bytes(const GemmGroup& work, BlockShape shape) {
  int bytes = 0;
  for (const Gemm& gemm : work.all()) {
    bytes = std::max(bytes, std::min(tiles_of(gemm), shape.warps()) * 2 * gemm.weights.chunk_size);
  }
  return bytes;
}

int spare_bytes(const Card& card, const GemmGroup& work, BlockShape shape) {
  return card.shared_bytes - kRowRingOffset - kLeastRowStages * shape.stage_bytes(card) - shape.sums_bytes() -
         least_rings_bytes(work, shape);
}

// A warpgroup dequantises a slab in about the time that it multiplies it with 6 groups, and the two hardly overlap.
int cost_of(const Card& card, const GemmGroup& work, const SumOrders& orders, BlockShape shape) {
  constexpr int kUnpacking = 6;
  constexpr int kWaiting = 8;
  // Time is counted in blocks of kMaxSlices parts. It is bound by all blocks together, and by those of each product.
  int total = 0;
  int waves = 0;
  for (int i = 0; i < work.count; ++i) {
    const int blocks = blocks_of(work.gemms[i], orders[i], shape) * ceil_div(work.rows, shape.rows());
    const int length = kMaxSlices / orders[i].parts;
    total += blocks * length;
    waves = std::max(waves, ceil_div(blocks, card.sm_count) * length);
  }
  const int shortest = kMaxSlices / std::ranges::max(orders, {}, &SplitK::parts).parts;
  waves = std::max(waves, round_up(ceil_div(total, card.sm_count), shortest));
  return waves * (shape.warpgroups * (kUnpacking + shape.groups) + kWaiting);
}

BlockShape choose_shape(const Card& card, const GemmGroup& work, const SumOrders& orders) {
  const bool generic = has_generic_type(work);
  BlockShape best{4, 1};
  int least = INT_MAX;
  for (const int groups : {4, 8, 16}) {
    if (!has_large_m_kernel(groups, card.has_wgmma, generic)) continue;
    for (BlockShape shape{groups, 1}; shape.warpgroups <= most_warpgroups(groups, generic); ++shape.warpgroups) {
      const int cost = cost_of(card, work, orders, shape);
      if (cost >= least || spare_bytes(card, work, shape) < 0) continue;
      least = cost;
      best = shape;
    }
  }
  return best;
}

}  // namespace

bool suits_large_m(const Card& card, const GemmGroup& work) {
  // The warps of a warpgroup run one codec.
  const bool mixed = std::ranges::any_of(
      work.all(), [](const Gemm& p) { return p.epilogue == Epilogue::Gated && p.up.type != p.weights.type; });
  const int repeats = (work.rows - 1) / (2 * kGroupRows);
  if (mixed || work.quantise.quants != nullptr || repeats == 0) return false;
  return card.always_large_m ||
         std::int64_t{tiles_of(work)} * kTileRows * work.in.width * repeats >= kLeastSaving * card.sm_count;
}

LargeMPlan plan_large_m(const Card& card, const GemmGroup& work) {
  const SumOrders orders = orders_of(work);
  const BlockShape shape = choose_shape(card, work, orders);
  const int stage = shape.stage_bytes(card);
  LargeMArguments a{
      .work = work,
      .warps = shape.warps(),
      .block_rows = shape.rows(),
      .row_blocks = ceil_div(work.rows, shape.rows()),
      .row_ring_bytes = std::min(kUsualRowStages, kLeastRowStages + spare_bytes(card, work, shape) / stage) * stage,
      .inverse_width = 1.0F / static_cast<float>(work.in.width)};
  const int rings_offset = kRowRingOffset + a.row_ring_bytes + shape.sums_bytes();
  int blocks = 0;
  int bytes = 0;
  for (int i = 0; i < work.count; ++i) {
    const Gemm& gemm = work.gemms[i];
    const int warps = std::min(tiles_of(gemm), shape.warps());
    const int chunk = gemm.weights.chunk_size;
    // Where few warps stream, each needs more in flight.
    const int chunks = warps < shape.warps() ? kMaxStages : kUsualChunks;
    a.shares[i] = {.first_block = blocks,
                   .order = orders[i],
                   .chunk_slabs = chunk_columns(gemm.weights.type) / kSlab,
                   .first_column = a.part_stride,
                   .ring = fit_rings(card, rings_offset, warps, chunk, chunks * chunk, false)};
    blocks += blocks_of(gemm, orders[i], shape);
    a.part_stride += orders[i].parts * tiles_of(gemm) * kTileRows;
    bytes = std::max(bytes, rings_offset + warps * a.shares[i].ring.bytes);
  }
  blocks *= a.row_blocks;
  // Asking for over half the shared memory keeps two blocks from sharing an SM while another has none.
  if (blocks <= card.sm_count) bytes = std::max(bytes, card.shared_bytes / 2 + (1 << 10));
  return {a, blocks, (shape.warps() + (card.has_wgmma ? kGroupWarps : 0)) * kWarp, bytes};
}

}  // namespace outrider::ops::cuda
