// Deals the tiles of a GEMM group out to the small-M kernel's blocks, and lays out their shared memory.
#include <algorithm>
#include <bit>
#include <span>

#include "ops/cuda/matmul/small_m.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kLongestList = 160;
constexpr int kInputsBytes = kStreamWarps * kWarp * 2 * sizeof(float);
constexpr std::int64_t kLeastPacedBytes = 48 << 10;  // for each SM
// A warp's ring holds two or three chunks. More in flight would only delay the loads of the input rows.
constexpr int kRingBytes = 2 * chunk_bytes(WeightType::Q6_K);

static_assert(kMaxSlices <= kStreamWarps);

using Counts = std::array<int, kMaxProjections>;

std::int64_t bytes_of_tile(const Gemm& gemm) { return gemm.weights.tile_bytes() + gemm.up.tile_bytes(); }

std::int64_t bytes_of(std::span<const Gemm> gemms) {
  std::int64_t bytes = 0;
  for (const Gemm& gemm : gemms) bytes += gemm.weights.tiles * bytes_of_tile(gemm);
  return bytes;
}

// Gives each GEMM a number of blocks, such that the busiest block reads as few bytes as possible.
Counts deal_blocks(std::span<const Gemm> gemms, int blocks) {
  Counts each{1, 1, 1, 1};
  const auto needed = [&](std::size_t i) { return ceil_div(gemms[i].weights.tiles, each[i]); };
  const auto grown = [&](std::size_t i) { return (each[i] + 1) * bytes_of_tile(gemms[i]); };
  while (true) {
    Counts counts{};
    int total = 0;
    std::size_t lightest = gemms.size();
    for (std::size_t i = 0; i < gemms.size(); ++i) {
      total += counts[i] = needed(i);
      if (counts[i] > 1 && (lightest == gemms.size() || grown(i) < grown(lightest))) lightest = i;
    }
    if (total <= blocks || lightest == gemms.size()) return counts;
    ++each[lightest];
  }
}

// Few tiles fill the card better if they are spread over more blocks with fewer rows each.
int choose_block_rows(const Card& card, std::span<const Gemm> gemms, int rows) {
  int tiles = 0;
  for (const Gemm& gemm : gemms) tiles += gemm.weights.tiles;
  const bool spread = tiles * ceil_div(rows, kGroupRows) <= card.sm_count - kGroupRows;
  return std::clamp(rows, 2, spread ? kGroupRows : 2 * kGroupRows);
}

// The half-occupancy variant overlaps with its neighbours, but lacks the registers for a long chunk's inputs. So it
// wins only while each SM's share of the weights is small.
bool suits_half_occupancy(const Card& card, std::span<const Gemm> gemms) {
  constexpr std::int64_t kMostInShortChunks = 352 << 10;
  constexpr std::int64_t kMostInLongChunks = 64 << 10;
  const bool short_chunks = chunk_columns(gemms[0].weights.type) < kLargestChunk;
  return bytes_of(gemms) < (short_chunks ? kMostInShortChunks : kMostInLongChunks) * card.sm_count;
}

int room_for_sums(const Card& card, bool half_occupancy, int largest_chunk) {
  if (half_occupancy) return card.shared_bytes / 6;
  const int ring = std::max(largest_chunk, std::min(kRingBytes, card.shared_bytes / 2 / kStreamWarps));
  return card.shared_bytes - kPartialsOffset - kInputsBytes - kStreamWarps * (ring + 4 * (kLongestList + 4));
}

// Fills in the shares and what follows from them, and returns the bytes of a block's partial sums.
int share_tiles(std::span<const Gemm> gemms, int free_blocks, int partial_room, SmallMArguments& a) {
  const Counts counts = deal_blocks(gemms, free_blocks / a.row_blocks);
  int blocks = 0;
  int partial_bytes = 0;
  for (std::size_t i = 0; i < gemms.size(); ++i) {
    const Tiles& weights = gemms[i].weights;
    const SplitK order = split_k(gemms[i], a.work.in.width);
    const int slices = order.slices;
    const int team_warps = slices * matrices_of(gemms[i]);
    const int teams = kStreamWarps / team_warps;
    const int tile_bytes = team_warps * a.block_rows * kTileRows * static_cast<int>(sizeof(float));
    const int length = ceil_div(std::max(weights.chunks, gemms[i].up.chunks), slices);
    // A block's chunk lists and partial sums must fit, so a tall matrix takes several waves of blocks.
    const int most = teams * std::max(1, std::min(kLongestList / length, partial_room / (teams * tile_bytes)));
    const int count = std::min(weights.tiles, counts[i] * ceil_div(weights.tiles, counts[i] * most));
    const int own_tiles = ceil_div(weights.tiles, count);
    a.list_length = std::max(a.list_length, length * ceil_div(own_tiles, teams) + 1);
    const int run = order.parts < slices ? slices / order.parts : std::max(slices, 4);
    a.shares[i] = {blocks, weights.tiles / count, weights.tiles % count, order, run, teams};
    blocks += count;
    partial_bytes = std::max(partial_bytes, own_tiles * tile_bytes);
  }
  a.gemm_blocks = blocks * a.row_blocks;
  return partial_bytes;
}

}  // namespace

SmallMPlan plan_small_m(const Card& card, const GemmGroup& work) {
  const std::span gemms = work.all();
  const int block_rows = choose_block_rows(card, gemms, work.rows);
  const bool half_occupancy = block_rows <= kGroupRows && !has_generic_type(work) && suits_half_occupancy(card, gemms);
  SmallMArguments a{.work = work,
                    .row_blocks = ceil_div(work.rows, block_rows),
                    .block_rows = block_rows,
                    .inverse_width = 1.0F / static_cast<float>(work.in.width),
                    .row_bits = std::countr_zero(static_cast<unsigned>(std::min(block_rows, work.rows)))};
  const int quantising_blocks = work.quantise.quants != nullptr ? work.rows : 0;
  // Quantising blocks run one after another on the SMs that the GEMMs leave them, and must not end last.
  const int quantising_sms = std::clamp(quantising_blocks / 2, kGroupRows, std::max(kGroupRows, card.sm_count / 4));
  const int free_blocks = card.sm_count - std::min(quantising_blocks, quantising_sms);
  int largest_chunk = 0;
  for (const Gemm& gemm : gemms) {
    largest_chunk = std::max({largest_chunk, gemm.weights.chunk_size, gemm.up.chunk_size});
  }
  a.inputs_offset =
      kPartialsOffset + share_tiles(gemms, free_blocks, room_for_sums(card, half_occupancy, largest_chunk), a);
  a.lists_offset = a.inputs_offset + (writes_residual(gemms[0]) ? kInputsBytes : 0);

  a.ring = fit_rings(card, round_up(a.lists_offset + kStreamWarps * a.list_length * 4, 128), kStreamWarps,
                     largest_chunk, kRingBytes, half_occupancy);
  if (half_occupancy && card.has_pdl && bytes_of(gemms) > kLeastPacedBytes * card.sm_count) {
    a.ring.pace = card.cycles_per_kilobyte * gemms[0].weights.chunk_size / 1024;
  }
  return {a, a.gemm_blocks + quantising_blocks, half_occupancy};
}

}  // namespace outrider::ops::cuda
