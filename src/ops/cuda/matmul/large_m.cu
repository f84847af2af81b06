// The large-M GEMM. A block takes one split-K part, one weight tile for each of its warps, and 8 * `Groups` rows. Each
// warp streams its own tile and dequantises it into the MMA's A operand, and all share a ring of the input rows. A
// small kernel before it swizzles the rows, and one after it adds the parts and runs the epilogue.
#include "ops/cuda/matmul/large_m.h"

#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/matmul/gemm.cuh"
#include "ops/cuda/matmul/row_ring.cuh"
#include "ops/cuda/primitives/chunk_stream.cuh"
#include "ops/cuda/primitives/warpgroup.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kStagingThreads = 128;
constexpr int kAddingThreads = 256;
constexpr int kAddingRuns = 4;  // the columns that each thread adds up

// A warp's work. The gate and up matrices of a gated GEMM go to alternate warps.
struct Place {
  int gemm;
  int part;
  int matrix;
  int tile;  // may lie beyond the last
  int first_row;
};

OUTRIDER_DEVICE Place find_place(const LargeMArguments& a, int groups, int warp) {
  const int block = not_hoisted(block_index()) / a.row_blocks;
  int gemm = 0;
#pragma unroll
  for (int i = 1; i < kMaxProjections; ++i) gemm += i < a.work.count && block >= a.shares[i].first_block ? 1 : 0;
  const LargeMShare& share = a.shares[gemm];
  const int index = block - share.first_block;
  const int tile = (index >> log2_of(share.order.parts)) * a.warps + warp;
  const int gated = matrices_of(a.work.gemms[gemm]) - 1;
  return {gemm, index & (share.order.parts - 1), tile & gated, tile >> gated,
          (block_index() - block * a.row_blocks) * groups * kGroupRows};
}

// Lists the chunks of a part, slice after slice, and then gives -1.
struct ChunkWalk {
  SplitK order;
  int chunks;

  OUTRIDER_DEVICE bool ends_slice(int chunk) const { return chunk + order.slices >= chunks; }
  OUTRIDER_DEVICE int after(int chunk) const {
    if (chunk < 0) return chunk;
    if (!ends_slice(chunk)) return chunk + order.slices;
    const int slice = (chunk & (order.slices - 1)) + order.parts;
    return slice < min(order.slices, chunks) ? slice : -1;
  }
};

// Gives a ChunkStream the addresses of those chunks in one tile.
struct TileChunks {
  ChunkWalk walk;
  const std::byte* tile;
  int chunk_size;
  int chunk;

  OUTRIDER_DEVICE bool done() const { return chunk < 0; }
  OUTRIDER_DEVICE static int tile_bytes() { return 0; }
  OUTRIDER_DEVICE const std::byte* next() {
    const std::byte* address = tile + chunk * chunk_size;
    chunk = walk.after(chunk);
    return address;
  }
};

template <int Groups>
OUTRIDER_DEVICE float4& part_sum(const LargeMArguments& a, int warp, int group, int lane) {
  return at<float4>(dynamic_shared() +
                    (kRowRingOffset + a.row_ring_bytes + (warp * Groups + group) * kGroupSumBytes + lane * 16));
}

OUTRIDER_DEVICE float* row_scales() { return reinterpret_cast<float*>(dynamic_shared() + kRowScalesOffset); }

// The grid is rows by columns. A thread takes 32 columns, and puts their pairs in the order of prefill_column().
__global__ void __maxnreg__(32) stage_rows_kernel(const __grid_constant__ LargeMArguments a) {
  pdl_trigger();
  const Operand& in = a.work.in;
  const int row = block_index();
  const int source = min(row, a.work.rows - 1);
  const int block = static_cast<int>(blockIdx.y) * kStagingThreads + thread_index();
  const int slabs = operand_stride(in.width) / kSlab;
  auto* to = reinterpret_cast<uint4*>(a.staged) +
             ((row / a.block_rows * slabs + block / 2) * a.block_rows + row % a.block_rows) * 8;
  pdl_wait();
  if (blockIdx.y + 1 == gridDim.y) {
    if (thread_index() >= kWarp) return;
    const float scale = in.squares == nullptr ? 1 : deferred_scale(in, deferred_squares(in, source), a.inverse_width);
    if (thread_index() == 0) a.scales[row] = scale;
  } else if (block < 2 * slabs) {
    const auto words = at<std::array<uint4, 4>>(operand_row(in, source) + 32 * block);
    const auto piece = [&](int i) -> uint4& { return to[(block % 2 * 4 + i) ^ (row % 8)]; };
    piece(0) = {words[0].x, words[1].x, words[2].x, words[3].x};
    piece(1) = {words[0].y, words[1].y, words[2].y, words[3].y};
    piece(2) = {words[0].z, words[1].z, words[2].z, words[3].z};
    piece(3) = {words[0].w, words[1].w, words[2].w, words[3].w};
  }
}

template <WeightType Type>
struct CodecOf {
  using Is = Slab<Type>;
};
template <WeightType Type>
  requires(has_chunk_factor(Type))
struct CodecOf<Type> {
  using Is = SlabBeforeFactor<Type>;
};

template <bool Wgmma, std::size_t Groups>
OUTRIDER_DEVICE void finish_mmas(std::array<Sums, Groups>& sums) {
  if constexpr (!Wgmma) return;
  wgmma_wait<0>();
  pin(sums);
}

// Returns while `Unfinished` groups of WGMMAs still run, so that the warp can dequantise the next weights meanwhile.
template <bool Wgmma, int Unfinished, std::size_t Groups>
OUTRIDER_DEVICE void start_block(std::array<Sums, Groups>& sums, const auto& slab, const std::byte* rows, int block) {
  const std::array weights = fragments(slab, block % 2);
  if constexpr (Wgmma) wgmma_fence();
  multiply_block<Wgmma>(sums, weights, rows, block);
  if constexpr (!Wgmma) return;
  wgmma_commit();
  wgmma_wait<Unfinished>();
}

OUTRIDER_DEVICE const std::byte* staged_rows(const LargeMArguments& a, const Place& place) {
  return a.staged + place.first_row * operand_stride(a.work.in.width) * sizeof(half);
}

template <int Groups>
OUTRIDER_DEVICE void produce_rows(const LargeMArguments& a, const Place& place) {
  constexpr int kSlabBytes = Groups * kGroupRows * kSlab * sizeof(half);
  const LargeMShare& share = a.shares[place.gemm];
  const ChunkWalk walk{share.order, a.work.gemms[place.gemm].weights.chunks};
  const int slabs = min(share.chunk_slabs, stage_slabs(Groups, true));
  const std::byte* rows = staged_rows(a, place);
  RowProducer producer(a.row_ring_bytes, slabs * kSlabBytes);
  pdl_wait();
#pragma unroll 1
  for (int chunk = place.part; chunk >= 0; chunk = walk.after(chunk)) {
#pragma unroll 1
    for (int slab = 0; slab < share.chunk_slabs; slab += slabs)
      producer.push(rows + (chunk * share.chunk_slabs + slab) * kSlabBytes);
  }
}

// Leaves the warp's sums in part_sum(). A warp without a tile multiplies whatever is in the first one's ring.
template <WeightType Type, int Groups, bool Wgmma, bool SumsInRegisters>
OUTRIDER_DEVICE void multiply_part(const LargeMArguments& a, const Place& place, int warp) {
  using Codec = CodecOf<Type>::Is;
  constexpr int kSlabs = chunk_columns(Type) / kSlab;
  constexpr int kUnrolled = needs_all_types(Type, kQuickDenseType) ? 1 : kSlabs;  // they are too many to unroll
  constexpr int kStageSlabs = std::min(kSlabs, stage_slabs(Groups, Wgmma));
  constexpr int kChunkStages = kSlabs / kStageSlabs;
  constexpr int kStageBytes = kStageSlabs * Groups * kGroupRows * kSlab * sizeof(half);
  // This type loads straight into the registers that a running WGMMA reads, so it must end first.
  constexpr int kOverlap = Type == WeightType::F16 ? 0 : 1;
  const Gemm& gemm = a.work.gemms[place.gemm];
  const Tiles& weights = place.matrix == 0 ? gemm.weights : gemm.up;
  const LargeMShare& share = a.shares[place.gemm];
  const bool has_tile = place.tile < weights.tiles;
  const ChunkWalk walk{share.order, weights.chunks};
  const std::byte* tile = weights.tile(place.tile);
  auto stream = start_stream(TypeTag<Type>{}, share.ring, warp,
                             TileChunks{walk, tile, chunk_bytes(Type), has_tile ? place.part : -1});
  // So short a matrix has too few warps to hide DRAM's latency, so its tiles are prefetched whole.
  if (has_tile && weights.tiles <= kGroupWarps && place.part == 0) prefetch(tile, weights.tile_bytes());
  pdl_wait();

  RowRing<kStageBytes> ring(a.row_ring_bytes);
  const std::byte* staged = staged_rows(a, place);
  int requested = place.part * kChunkStages;
  const auto next_rows = [&] {
    const std::byte* from = staged + requested * kStageBytes;
    const auto stage = static_cast<unsigned>(requested);
    requested = (stage + 1) % kChunkStages != 0 ? requested + 1 : walk.after(stage / kChunkStages) * kChunkStages;
    return from;
  };
#pragma unroll 1
  for (int stage = 0; !Wgmma && stage < ring.stages() && requested >= 0; ++stage) ring.fill(stage, next_rows());

  const auto multiply_chunk = [&](std::array<Sums, Groups>& sums) {
    const std::byte* chunk = has_tile ? stream.wait() : dynamic_shared() + share.ring.offset;
    const std::byte* rows = nullptr;
#pragma unroll kUnrolled
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int own = slab % kStageSlabs;
      const Codec packed(chunk, slab, lane_index());
      if (own == 0) rows = ring.take_next();
      start_block<Wgmma, 1>(sums, packed, rows, 2 * own);
      if (own == 0) ring.release_previous();
      start_block<Wgmma, kOverlap>(sums, packed, rows, 2 * own + 1);
      if (!Wgmma && own == (kStageSlabs - 1) / 2 && ring.has_previous() && requested >= 0)
        ring.refill_previous(next_rows());
    }
    return chunk;
  };
  std::array<float4, Groups> totals{};
#pragma unroll 1
  for (int chunk = place.part; chunk >= 0;) {
    std::array<Sums, Groups> slice{};
#pragma unroll 1
    for (bool ended = false; !ended; chunk = walk.after(chunk)) {
      ended = walk.ends_slice(chunk);
      if constexpr (has_chunk_factor(Type)) {
        std::array<Sums, Groups> own{};
        const Codec first(multiply_chunk(own), 0, lane_index());
        finish_mmas<Wgmma>(own);
        add_with_factor(slice, own, first);
      } else {
        multiply_chunk(slice);
      }
      stream.release();
    }
    finish_mmas<Wgmma>(slice);
#pragma unroll
    for (int n = 0; n < Groups; ++n) {
      float4& total = SumsInRegisters ? totals[n] : part_sum<Groups>(a, warp, n, lane_index());
      total = {total.x + slice[n][0], total.y + slice[n][1], total.z + slice[n][2], total.w + slice[n][3]};
    }
  }
#pragma unroll
  for (int n = 0; n < Groups && SumsInRegisters; ++n) part_sum<Groups>(a, warp, n, lane_index()) = totals[n];
}

OUTRIDER_DEVICE float* part_sums_of(const LargeMArguments& a, int index, int row, int part, int matrix) {
  const Gemm& gemm = a.work.gemms[index];
  return a.part_sums + static_cast<std::size_t>(row) * a.part_stride + a.shares[index].first_column +
         (part * matrices_of(gemm) + matrix) * gemm.weights.tiles * kTileRows;
}

template <int Groups>
OUTRIDER_DEVICE void store_part(const LargeMArguments& a, const Place& place, int warp) {
  float* to = part_sums_of(a, place.gemm, place.first_row, place.part, place.matrix) + place.tile * kTileRows;
  const int lane = lane_not_hoisted();
#pragma unroll 2
  for (int n = 0; n < Groups; ++n) {
    const Sums sums = to_sums(part_sum<Groups>(a, warp, n, lane));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = n * kGroupRows + lane % 4 * 2 + i % 2;
      if (place.first_row + row < a.work.rows) to[row * a.part_stride + lane / 4 + i / 2 * 8] = sums[i];
    }
  }
}

// The two warps of a gated tile take its groups in turn.
template <int Groups>
OUTRIDER_DEVICE void store_outputs(const LargeMArguments& a, const Place& place, int warp) {
  const Gemm& gemm = a.work.gemms[place.gemm];
  const int lane = lane_not_hoisted();
#pragma unroll 2
  for (int n = place.matrix; n < Groups; n += matrices_of(gemm)) {
    const Sums values = to_sums(part_sum<Groups>(a, warp - place.matrix, n, lane));
    const Sums ups = to_sums(part_sum<Groups>(a, warp | 1, n, lane));
    const float2 pair = at<float2>(row_scales() + n * kGroupRows + lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = n * kGroupRows + lane % 4 * 2 + i % 2;
      const int column = place.tile * kTileRows + lane / 4 + i / 2 * 8;
      if (place.first_row + row >= a.work.rows || column >= gemm.weights.rows) continue;
      const float scale = i % 2 == 0 ? pair.x : pair.y;
      store_output(gemm, place.first_row + row, column, values[i] * scale, [&] { return ups[i] * scale; });
    }
  }
}

// Gives the warps of the block's warpgroups that have any tile.
OUTRIDER_DEVICE int busy_warps(const LargeMArguments& a, int groups) {
  const Place first = find_place(a, groups, 0);
  const Gemm& gemm = a.work.gemms[first.gemm];
  return min(a.warps, round_up((gemm.weights.tiles - first.tile) * matrices_of(gemm), kGroupWarps));
}

template <int Groups>
OUTRIDER_DEVICE void load_row_scales(const LargeMArguments& a, int first_row) {
#pragma unroll
  for (int row = lane_index(); row < Groups * kGroupRows; row += kWarp) row_scales()[row] = a.scales[first_row + row];
}

// With WGMMA, one more warpgroup follows those that multiply. Its first warp is the producer.
template <int Groups, bool Wgmma, bool AllTypes, int Warpgroups = most_warpgroups(Groups, AllTypes)>
__global__ void __launch_bounds__((Warpgroups + (Wgmma ? 1 : 0)) * kGroupWarps * kWarp, 1)
    large_m_kernel(const __grid_constant__ LargeMArguments a) {
  constexpr bool kSumsInRegisters =
      Wgmma && !AllTypes && (Groups == 4 || (Groups == 8 && Warpgroups <= kFewWarpgroups));
  // Six warpgroups start with 80 registers each, and WGMMAs of 8 groups run side by side only with more.
  constexpr bool kMovesRegisters = Wgmma && Groups == 8 && Warpgroups == 5;
  pdl_trigger();
  touch_arguments(a);
  const int warp = warp_index();
  // Without TMA every thread helps to copy the rows.
  const int readers = Wgmma ? busy_warps(a, Groups) : a.warps;
  if (warp < readers) open_ring(a.shares[0].ring, warp);
  open_row_ring(Wgmma, readers);
  const Place first = find_place(a, Groups, warp);
  if (Wgmma && warp >= readers) {
    if constexpr (kMovesRegisters) give_up_registers<40>();
    if (warp == a.warps && elect_lane()) produce_rows<Groups>(a, first);
    if (warp == a.warps + 1) {
      pdl_wait();
      load_row_scales<Groups>(a, first.first_row);
    }
    __syncwarp();
    return meet_block();
  }
  if constexpr (kMovesRegisters) take_registers<88>();
#pragma unroll
  for (int n = 0; n < Groups && !kSumsInRegisters; ++n) part_sum<Groups>(a, warp, n, lane_index()) = {};
  with_type<AllTypes, kQuickDenseType>(a.work.gemms[first.gemm].weights.type, [&](auto tag) {
    multiply_part<decltype(tag)::kType, Groups, Wgmma, kSumsInRegisters>(a, first, warp);
  });
  // The place is worked out again, since holding it would take registers from the main loop.
  const Place place = find_place(a, Groups, warp);
  if (!Wgmma && warp == 0) load_row_scales<Groups>(a, place.first_row);
  meet_block();
  if (place.tile >= a.work.gemms[place.gemm].weights.tiles) return;
  a.part_sums != nullptr ? store_part<Groups>(a, place, warp) : store_outputs<Groups>(a, place, warp);
}

// The grid is rows by columns by GEMMs.
__global__ void __launch_bounds__(kAddingThreads) add_parts_kernel(const __grid_constant__ LargeMArguments a) {
  pdl_trigger();
  const GemmGroup& work = a.work;
  const Gemm& gemm = work.gemms[blockIdx.z];
  const LargeMShare& share = a.shares[blockIdx.z];
  const int row = block_index();
  const int first = static_cast<int>(blockIdx.y) * kAddingRuns * kAddingThreads + thread_index();
  const auto column_of = [&](int run) { return min(first + run * kAddingThreads, gemm.weights.rows - 1); };
  pdl_wait();
  if (first - thread_index() >= gemm.weights.rows) return;
  const float scale = a.scales[row];
  std::array<float2, kAddingRuns> before{};  // the residual's value and the norm's weight
#pragma unroll
  for (int run = 0; run < kAddingRuns; ++run) {
    if (gemm.epilogue == Epilogue::Residual)
      before[run].x = work.residual.values[row * gemm.weights.rows + column_of(run)];
    if (writes_residual(gemm)) before[run].y = work.residual.norm[column_of(run)];
  }
  const auto add_parts = [&](int matrix) {
    std::array<float, kAddingRuns> totals{};
#pragma unroll 4
    for (int part = 0; part < share.order.parts; ++part) {
      const float* own = part_sums_of(a, static_cast<int>(blockIdx.z), row, part, matrix);
#pragma unroll
      for (int run = 0; run < kAddingRuns; ++run) totals[run] += own[column_of(run)];
    }
    return totals;
  };
  const std::array totals = add_parts(0);
  const std::array ups = gemm.epilogue == Epilogue::Gated ? add_parts(1) : totals;
#pragma unroll
  for (int run = 0; run < kAddingRuns; ++run) {
    const int column = first + run * kAddingThreads;
    const bool real = column < gemm.weights.rows;
    const float value = totals[run] * scale;
    if (writes_residual(gemm)) {
      store_residual(work.residual, row, column, before[run].x + value, before[run].y, real);
    } else if (real) {
      store_output(gemm, row, column, value, [&] { return ups[run] * scale; });
    }
  }
}

template <bool AllTypes>
auto kernel_for(const Card& card, int groups, int warpgroups) {
  if (!card.has_wgmma) return large_m_kernel<4, false, AllTypes>;
  if constexpr (!AllTypes) {
    if (groups == 16) return large_m_kernel<16, true, false>;
    if (groups == 8 && warpgroups <= kFewWarpgroups) return large_m_kernel<8, true, false, kFewWarpgroups>;
  }
  return groups == 4 ? large_m_kernel<4, true, AllTypes> : large_m_kernel<8, true, AllTypes>;
}

}  // namespace

void launch_large_m(Context& context, const LargeMPlan& plan) {
  LargeMArguments a = plan.arguments;
  a.staged = context.scratch_operand(Scratch::StagedRows, a.row_blocks * a.block_rows, a.work.in.width).data;
  a.scales = context.scratch<float>(Scratch::RowScales, kMaxStepRows);
  const bool has_parts = std::ranges::any_of(a.shares, [](const LargeMShare& share) { return share.order.parts > 1; });
  if (has_parts || writes_residual(a.work.gemms[0])) {
    // Outgrown scratch is never given back, so the first GEMM already takes room for any usual one.
    const int columns = std::max(a.part_stride, 3 * context.card.sm_count * kGroupWarps * kTileRows);
    a.part_sums = context.scratch<float>(Scratch::SplitValues, static_cast<std::size_t>(a.work.rows) * columns);
  }
  // The last blocks find the rows' scales.
  const dim3 staging(a.row_blocks * a.block_rows, ceil_div(operand_stride(a.work.in.width) / 32, kStagingThreads) + 1);
  context.launch(stage_rows_kernel, {staging, kStagingThreads, 0, Footprint::Slight}, a);
  const int groups = a.block_rows / kGroupRows;
  context.launch(has_generic_type(a.work) ? kernel_for<true>(context.card, groups, a.warps / kGroupWarps)
                                          : kernel_for<false>(context.card, groups, a.warps / kGroupWarps),
                 {dim3(plan.blocks), plan.threads, plan.shared_bytes}, a);
  if (a.part_sums == nullptr) return;
  int widest = 0;
  for (const Gemm& gemm : a.work.all()) widest = std::max(widest, gemm.weights.rows);
  const dim3 blocks(a.work.rows, ceil_div(widest, kAddingRuns * kAddingThreads), a.work.count);
  context.launch(add_parts_kernel, {blocks, kAddingThreads}, a);
}

}  // namespace outrider::ops::cuda
