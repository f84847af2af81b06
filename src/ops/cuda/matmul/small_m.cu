// The small-M GEMM. A block takes a range of one matrix's tiles and up to 8 * `Groups` rows. Its 16 warps form teams,
// and each warp of a team takes one split-K slice of the team's tiles. The weights are the MMA's A operand and the rows
// its B operand. Partial sums stay in shared memory until the epilogue adds them.
#include "ops/cuda/matmul/small_m.h"

#include <utility>

#include "ops/cuda/experts/int8_mma.cuh"
#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/matmul/gemm.cuh"
#include "ops/cuda/primitives/chunk_stream.cuh"
#include "ops/cuda/primitives/range_prefetch.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kThreads = kStreamWarps * kWarp;

__device__ void quantise_operand(const GemmGroup& work, int row) {
  constexpr int kBatch = 5;
  const int width = work.in.width;
  const half* values = operand_row(work.in, row);
  pdl_wait();
  if (thread_index() == 0) work.quantise.deferred_scales[row] = 1;
#pragma unroll 1
  for (int first = thread_index(); first < width; first += kBatch * kThreads) {
    std::array<float, kBatch> loaded;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = __half2float(values[min(first + i * kThreads, width - 1)]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kThreads;
      if (column < width) store_quants(work.quantise.quants + row * quant_stride(width), column, loaded[i]);
    }
  }
}

__device__ void quantise_row(const GemmGroup& work, int row) {
  constexpr int kBatch = 4;
  const int width = work.in.width;
  const QuantiseJob& job = work.quantise;
  if (job.quants == nullptr || row >= work.rows) return pdl_wait();
  if (job.norm == nullptr) return quantise_operand(work, row);
  if (thread_index() < kWarp) prefetch(reinterpret_cast<const std::byte*>(job.norm), width * 4);
  pdl_wait();
#pragma unroll 1
  for (int first = thread_index(); first < width; first += kBatch * kThreads) {
    std::array<float2, kBatch> loaded;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = min(first + i * kThreads, width - 1);
      loaded[i] = {work.residual.values[row * width + column], job.norm[column]};
    }
    const float factor = inverse_rms(deferred_squares(work.in, row), width, work.in.epsilon);
    if (first == 0) job.deferred_scales[row] = factor / kDeferredNormScale;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kThreads;
      if (column < width)
        store_quants(job.quants + row * quant_stride(width), column, loaded[i].x * factor * loaded[i].y);
    }
  }
}

// A block's work. It is parked in shared memory while the main loop needs the registers.
struct Range {
  int gemm;
  int first_tile;
  int tiles;
  int first_row;
  int rows;
};

// One of a block's results. They are numbered by tile, then row, then column.
struct Element {
  int tile;
  int row;  // both within the block
  int column;
  bool real;
};

OUTRIDER_DEVICE float* scales() { return reinterpret_cast<float*>(dynamic_shared() + kScalesOffset); }

OUTRIDER_DEVICE Range find_range(const SmallMArguments& a) {
  const int block = a.row_blocks == 1 ? block_index() : block_index() / a.row_blocks;
  int gemm = 0;
#pragma unroll
  for (int i = 1; i < kMaxProjections; ++i) gemm += i < a.work.count && block >= a.shares[i].first_block ? 1 : 0;
  const Share& share = a.shares[gemm];
  const int index = block - share.first_block;
  const int first_row = (block_index() - block * a.row_blocks) * a.block_rows;
  return {gemm, index * share.tiles + min(index, share.longer_blocks),
          share.tiles + (index < share.longer_blocks ? 1 : 0), first_row, min(a.block_rows, a.work.rows - first_row)};
}

OUTRIDER_DEVICE Element find_element(const SmallMArguments& a, const Range& range, int index) {
  const int tile = index / kTileRows >> a.row_bits;
  const int row = index / kTileRows - (tile << a.row_bits);
  const int column = (range.first_tile + tile) * kTileRows + index % kTileRows;
  return {tile, row, column, row < range.rows && tile < range.tiles && column < a.work.gemms[range.gemm].weights.rows};
}

// The old residual and RMSNorm weight of a thread's first element wait here, since registers for them would spill.
OUTRIDER_DEVICE float2& first_inputs(const SmallMArguments& a, int thread) {
  return at<float2>(dynamic_shared() + a.inputs_offset + thread * sizeof(float2));
}

OUTRIDER_DEVICE const float* old_residual(const SmallMArguments& a, const Range& range, const Element& e) {
  return a.work.residual.values + (range.first_row + e.row) * a.work.residual.normed.width + e.column;
}

OUTRIDER_DEVICE void request_first_inputs(const SmallMArguments& a, const Range& range) {
  const int thread = not_hoisted(thread_index());
  const Element e = find_element(a, range, thread);
  if (!e.real) return;
  cp_async_word(&first_inputs(a, thread).x, old_residual(a, range, e));
  cp_async_word(&first_inputs(a, thread).y, a.work.residual.norm + e.column);
  cp_async_commit();
}

// Finds each row's deferred RMSNorm factor. The last warps do that, since they are the likeliest to be idle.
OUTRIDER_DEVICE void find_scales(const SmallMArguments& a, const Range& range, int warp) {
  const Operand& in = a.work.in;
  const int first = 2 * (kStreamWarps - 1 - warp);
  if (in.squares == nullptr || first >= range.rows) return;
  const int row = first + lane_index() / kTileRows;
  const float squares = deferred_squares(in, range.first_row + min(row, range.rows - 1));
  if (lane_index() % kTileRows == 0) scales()[row] = deferred_scale(in, squares, a.inverse_width);
}

// Byte offsets of one warp's partial sums, within an array of Sums [tile][warp of the team][pair of rows][lane / 4].
struct KeptSums {
  int first;
  int stride;
  int end;
};

// The main loop. A warp loads the inputs for one chunk of K, multiplies that chunk of each of its tiles, and moves on.
// With too few registers for a long chunk's inputs, it loads them again for each tile.
template <bool HalfOccupancy, class Stream, std::size_t Groups>
OUTRIDER_DEVICE void multiply_slice(Stream& stream, Slice slice, const std::array<const uint4*, Groups>& rows,
                                    KeptSums kept, bool holds_rows) {
  constexpr WeightType kType = Stream::kType;
  constexpr bool kHolds = Groups * sizeof(HalfInputs<kType>) <= (HalfOccupancy ? 16 : 64) * sizeof(Word);
  constexpr int kGroupBytes = kGroupRows * kTileRows * sizeof(float);
#pragma unroll 1
  for (int chunk = slice.index; chunk < slice.end; chunk += slice.count) {
    std::array<HalfInputs<kType>, Groups> inputs;
    if constexpr (kHolds) {
#pragma unroll
      for (std::size_t n = 0; n < Groups; ++n) inputs[n] = load_halves<kType>(rows[n], chunk);
    }
#pragma unroll 1
    for (int place = kept.first; place < kept.end; place += kept.stride) {
      const auto total = [&](std::size_t n) -> float4& {
        return at<float4>(dynamic_shared() + (place + n * kGroupBytes));
      };
      std::array<Sums, Groups> sums{};
#pragma unroll
      for (std::size_t n = 0; n < Groups; ++n) {
        if (holds_rows) sums[n] = to_sums(total(n));
      }
      multiply_halves<kType, Chains::One>(sums, stream.wait(), [&](int n, int block) {
        return kHolds ? inputs[n][block] : load_block<kType>(rows[n], chunk, block);
      });
      stream.release();
      if (!holds_rows) continue;
#pragma unroll
      for (std::size_t n = 0; n < Groups; ++n) total(n) = to_float4(sums[n]);
    }
  }
}

OUTRIDER_DEVICE void finish(const SmallMArguments& a) {
  const Range range = at<Range>(dynamic_shared() + kRangeOffset);
  const Gemm& gemm = a.work.gemms[range.gemm];
  const int slices = a.shares[range.gemm].order.slices;
  const int run = a.shares[range.gemm].run;
  const int slice_floats = not_hoisted(a.block_rows * kTileRows);
  const int thread = not_hoisted(thread_index());
#pragma unroll 1
  for (int index = thread; index < round_up((range.tiles << a.row_bits) * kTileRows, kWarp); index += kThreads) {
    const Element e = find_element(a, range, index);
    const float scale = a.work.in.squares != nullptr ? scales()[e.row] : 1;
    const auto total = [&](int matrix) {
      const float* kept = reinterpret_cast<const float*>(dynamic_shared() + kPartialsOffset) +
                          ((e.tile * matrices_of(gemm) + matrix) * slices * slice_floats +
                           (e.row / 2 * 8 + (index & 7)) * 4 + (index >> 2 & 2) + (e.row & 1));
      float sum = 0;
      float part = 0;
#pragma unroll 1
      for (int i = 0; i < slices && e.real; i += 4, kept += 4 * slice_floats) {
        const float2 first{kept[0], slices > 1 ? kept[slice_floats] : 0};
        const float2 second = slices > 2 ? float2{kept[2 * slice_floats], kept[3 * slice_floats]} : float2{};
        part = part + first.x + first.y;
        if (run == 2) sum += std::exchange(part, 0);
        part = part + second.x + second.y;
        if (((i + 4) & (run - 1)) == 0) sum += std::exchange(part, 0);
      }
      return sum * scale;
    };
    const float value = total(0);
    const int row = range.first_row + e.row;
    if (writes_residual(gemm)) {
      float2 inputs{};
      if (e.real)
        inputs = index == thread ? first_inputs(a, thread)
                                 : float2{*old_residual(a, range, e), a.work.residual.norm[e.column]};
      store_residual(a.work.residual, row, e.column, (gemm.epilogue == Epilogue::Residual ? inputs.x : 0) + value,
                     inputs.y, e.real);
    } else if (e.real) {
      store_output(gemm, row, e.column, value, [&] { return total(1); });
    }
  }
}

OUTRIDER_DEVICE void prefetch_next(const SmallMArguments& a, int warp) {
  const int block = a.gemm_blocks - 1 - block_index();
  if (block >= a.next.blocks || a.next.bytes == 0) return;
  const Tiles& next = a.next.matrices[warp % 2];
#pragma unroll 1
  for (int tile = warp / 2 * a.next.blocks + block; tile < next.tiles; tile += kStreamWarps / 2 * a.next.blocks) {
    prefetch(next.tile(tile), min(a.next.bytes, next.tile_bytes()));
  }
}

template <int Groups, bool HalfOccupancy, bool AllTypes = false>
__global__ void __launch_bounds__(kThreads, HalfOccupancy ? kHalfOccupancyBlocks : 1)
    small_m_kernel(const __grid_constant__ SmallMArguments a) {
  pdl_trigger();
  touch_arguments(a);
  if (block_index() >= a.gemm_blocks) return quantise_row(a.work, block_index() - a.gemm_blocks);
  const Range range = find_range(a);
  if (thread_index() == 0) at<Range>(dynamic_shared() + kRangeOffset) = range;
  const Gemm& gemm = a.work.gemms[range.gemm];
  const Share& share = a.shares[range.gemm];
  const auto [slices, parts] = share.order;
  const int warp = warp_index();
  const int lane = lane_index();
  open_ring(a.ring, warp);
  const int team_warps = slices * matrices_of(gemm);
  const int team = warp >> log2_of(team_warps);
  const int member = warp & (team_warps - 1);
  const Tiles& weights = member < slices ? gemm.weights : gemm.up;
  const int tiles = (range.tiles - team + share.teams - 1) >> log2_of(share.teams);
  // Neighbouring warps take the slices of one part.
  const int spread = (member & (slices - 1)) * parts;
  const Slice slice{tiles > 0 ? weights.chunks : 0, (spread & (slices - 1)) + (spread >> log2_of(slices)), slices};
  const int length = (slice.end - slice.index + slice.count - 1) >> log2_of(slice.count);
  const int list_offset = a.lists_offset + warp * a.list_length * 4;
#pragma unroll 1
  for (int i = lane; i <= length * tiles; i += kWarp) {
    const int nth = i / max(tiles, 1);
    const int tile = team + (i - nth * tiles) * share.teams;
    const int offset = (tile * weights.chunks + slice.index + nth * slice.count) * (weights.chunk_size / 16);
    at<int>(dynamic_shared() + list_offset + 4 * i) = i < length * tiles ? offset : -1;
  }
  __syncwarp();
  const ChunkList list(list_offset, weights.tile(range.first_tile));

  const int slice_bytes = a.block_rows * kTileRows * 4;
  const int first_place = kPartialsOffset + warp * slice_bytes + (lane % 4 * 8 + lane / 4) * 16;
  const KeptSums kept{first_place, kStreamWarps * slice_bytes, first_place + tiles * kStreamWarps * slice_bytes};
  const bool holds_rows = Groups > 1 || lane % 4 * 2 < a.block_rows;
  std::array<const uint4*, Groups> rows;
#pragma unroll
  for (int n = 0; n < Groups; ++n) {
    rows[n] = lane_part(operand_row(a.work.in, range.first_row + min(n * kGroupRows + lane / 4, range.rows - 1)));
  }

  with_type<AllTypes, kQuickDenseType>(weights.type, [&](auto tag) {
    auto stream = start_stream(tag, a.ring, warp, list);
    // Without these prefetches, the loads would miss L2 after the previous kernel has ended.
    if (range.tiles == 1 && team == 0 && slice.index == 0)
      prefetch(weights.tile(range.first_tile), weights.tile_bytes());
    if (warp == 0 && writes_residual(gemm)) {
      prefetch(reinterpret_cast<const std::byte*>(a.work.residual.norm + range.first_tile * kTileRows),
               range.tiles * kTileRows * 4);
    }
#pragma unroll 1
    for (int place = kept.first; place < kept.end && holds_rows; place += kept.stride) {
#pragma unroll
      for (int n = 0; n < Groups; ++n) at<float4>(dynamic_shared() + place + n * kGroupRows * kTileRows * 4) = {};
    }
    if constexpr (HalfOccupancy) prefetch_range(a.next_ranges, warp);
    pdl_wait();
    if (writes_residual(gemm)) request_first_inputs(a, range);
    find_scales(a, range, warp);
    multiply_slice<HalfOccupancy>(stream, slice, rows, kept, holds_rows);
  });
  if constexpr (!HalfOccupancy) prefetch_next(a, warp);
  cp_async_wait<0>();
  __syncthreads();
  finish(a);
}

}  // namespace

void launch_small_m(Context& context, const SmallMPlan& plan) {
  const SmallMArguments& arguments = plan.arguments;
  const Grid grid{context.full_grid(plan.blocks), kThreads, arguments.ring.offset + kStreamWarps * arguments.ring.bytes,
                  plan.half_occupancy ? Footprint::Half : Footprint::Any};
  if (plan.half_occupancy) return context.launch(small_m_kernel<1, true>, grid, arguments);
  const bool two_groups = arguments.block_rows > kGroupRows;
  if (has_generic_type(arguments.work)) {
    return context.launch(two_groups ? small_m_kernel<2, false, true> : small_m_kernel<1, false, true>, grid,
                          arguments);
  }
  context.launch(two_groups ? small_m_kernel<2, false> : small_m_kernel<1, false>, grid, arguments);
}

}  // namespace outrider::ops::cuda
