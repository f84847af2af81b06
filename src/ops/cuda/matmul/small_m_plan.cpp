// Shares the narrow schedule's products out among blocks and warps.
#include <algorithm>
#include <bit>
#include <span>

#include "ops/cuda/matmul/small_m.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kLongestList = 160;
constexpr int kInputsBytes = kStreamWarps * kWarp * 2 * sizeof(float);
constexpr std::int64_t kLeastPacedBytes = 48 << 10;  // of a multiprocessor
// Two or three chunks. More in flight only makes the loads of the rows wait longer.
constexpr int kRingBytes = 2 * chunk_bytes(WeightType::Q6_K);

static_assert(kMaxSlices <= kStreamWarps);

using Counts = std::array<int, kMaxProjections>;

std::int64_t bytes_of_tile(const Product& product) { return product.weights.tile_bytes() + product.up.tile_bytes(); }

std::int64_t bytes_of(std::span<const Product> products) {
  std::int64_t bytes = 0;
  for (const Product& product : products) bytes += product.weights.tiles * bytes_of_tile(product);
  return bytes;
}

// How many blocks each product gets, so that the busiest has the fewest bytes.
Counts deal_blocks(std::span<const Product> products, int blocks) {
  Counts each{1, 1, 1, 1};
  const auto needed = [&](std::size_t i) { return ceil_div(products[i].weights.tiles, each[i]); };
  const auto grown = [&](std::size_t i) { return (each[i] + 1) * bytes_of_tile(products[i]); };
  while (true) {
    Counts counts{};
    int total = 0;
    std::size_t lightest = products.size();
    for (std::size_t i = 0; i < products.size(); ++i) {
      total += counts[i] = needed(i);
      if (counts[i] > 1 && (lightest == products.size() || grown(i) < grown(lightest))) lightest = i;
    }
    if (total <= blocks || lightest == products.size()) return counts;
    ++each[lightest];
  }
}

// Few tiles are better spread over more blocks with fewer rows each.
int choose_block_rows(const Card& card, std::span<const Product> products, int rows) {
  int tiles = 0;
  for (const Product& product : products) tiles += product.weights.tiles;
  const bool spread = tiles * ceil_div(rows, kGroupRows) <= card.multiprocessors - kGroupRows;
  return std::clamp(rows, 2, spread ? kGroupRows : 2 * kGroupRows);
}

// The lean schedule overlaps with its neighbours but has no registers to hold a long chunk's inputs, so it wins only
// while a multiprocessor's share of the weights is small.
bool suits_lean(const Card& card, std::span<const Product> products) {
  constexpr std::int64_t kMostInShortChunks = 300 << 10;
  constexpr std::int64_t kMostInLongChunks = 64 << 10;
  const bool short_chunks = chunk_columns(products[0].weights.type) < kLargestChunk;
  return bytes_of(products) < (short_chunks ? kMostInShortChunks : kMostInLongChunks) * card.multiprocessors;
}

int room_for_sums(const Card& card, bool lean, int largest_chunk) {
  if (lean) return card.shared_bytes / 6;
  const int ring = std::max(largest_chunk, std::min(kRingBytes, card.shared_bytes / 2 / kStreamWarps));
  return card.shared_bytes - kPartialsOffset - kInputsBytes - kStreamWarps * (ring + 4 * (kLongestList + 4));
}

// Fills in the shares and what follows from them, and returns the bytes of a block's partial sums.
int share_tiles(std::span<const Product> products, int free_blocks, int partial_room, SmallMArguments& a) {
  const Counts counts = deal_blocks(products, free_blocks / a.row_blocks);
  int blocks = 0;
  int partial_bytes = 0;
  for (std::size_t i = 0; i < products.size(); ++i) {
    const Tiles& weights = products[i].weights;
    const SplitK order = split_k(products[i], a.work.in.width);
    const int slices = order.slices;
    const int team_warps = slices * matrices_of(products[i]);
    const int teams = kStreamWarps / team_warps;
    const int tile_bytes = team_warps * a.block_rows * kTileRows * static_cast<int>(sizeof(float));
    const int steps = ceil_div(std::max(weights.chunks, products[i].up.chunks), slices);
    // A block's list and sums must fit, so a tall matrix takes several waves of blocks.
    const int most = teams * std::max(1, std::min(kLongestList / steps, partial_room / (teams * tile_bytes)));
    const int count = std::min(weights.tiles, counts[i] * ceil_div(weights.tiles, counts[i] * most));
    const int own_tiles = ceil_div(weights.tiles, count);
    a.list_length = std::max(a.list_length, steps * ceil_div(own_tiles, teams) + 1);
    const int run = order.parts < slices ? slices / order.parts : std::max(slices, 4);
    a.shares[i] = {blocks, weights.tiles / count, weights.tiles % count, order, run, teams};
    blocks += count;
    partial_bytes = std::max(partial_bytes, own_tiles * tile_bytes);
  }
  a.product_blocks = blocks * a.row_blocks;
  return partial_bytes;
}

}  // namespace

SmallMPlan plan_narrow(const Card& card, const TreeProducts& work, const NextWeights& next) {
  const std::span products = work.all();
  const int block_rows = choose_block_rows(card, products, work.rows);
  const bool lean = block_rows <= kGroupRows && !has_generic_type(work) && suits_lean(card, products);
  SmallMArguments a{.work = work,
                    .row_blocks = ceil_div(work.rows, block_rows),
                    .block_rows = block_rows,
                    .inverse_width = 1.0F / static_cast<float>(work.in.width),
                    .row_bits = std::countr_zero(static_cast<unsigned>(std::min(block_rows, work.rows))),
                    .next = next};
  const int rounding_blocks = work.rounding.quants != nullptr ? work.rows : 0;
  const int free_blocks = card.multiprocessors - std::min(rounding_blocks, kGroupRows);
  int largest_chunk = 0;
  for (const Product& product : products) {
    largest_chunk = std::max({largest_chunk, product.weights.chunk_size, product.up.chunk_size});
  }
  a.inputs_offset = kPartialsOffset + share_tiles(products, free_blocks, room_for_sums(card, lean, largest_chunk), a);
  a.lists_offset = a.inputs_offset + (writes_residual(products[0]) ? kInputsBytes : 0);
  a.next.blocks = std::min(a.product_blocks, card.multiprocessors);

  a.ring = fit_rings(card, round_up(a.lists_offset + kStreamWarps * a.list_length * 4, 128), kStreamWarps,
                     largest_chunk, kRingBytes, lean);
  if (lean && card.overlaps_kernels && bytes_of(products) > kLeastPacedBytes * card.multiprocessors) {
    a.ring.pace = card.cycles_per_kilobyte * products[0].weights.chunk_size / 1024;
  }
  return {a, a.product_blocks + rounding_blocks, lean};
}

}  // namespace outrider::ops::cuda
