// The prefill GEMM of cards without WGMMA. A block multiplies 8 weight tiles with 64 or 128 rows. Each warp dequantises
// its own tile from global memory into the MMA's A operand, and the rows come through a swizzled cp.async pipeline in
// shared memory. Aligned outputs are stored 16 bytes at a time.
#include "ops/cuda/matmul/fp16_mma.cuh"
#include "ops/cuda/matmul/prefill_gemm.h"
#include "ops/cuda/primitives/residual.cuh"
#include "ops/cuda/primitives/warpgroup.cuh"
#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kColumns = kWarps * kTileRows;
constexpr int kStages = 4;
constexpr int kBandRuns = 8;
constexpr int kRowBytes = kSlab * sizeof(half);
constexpr int kPassRows = 32;  // the block's threads copy this many rows at once
constexpr int kResultStride = kColumns + 4;

struct Arguments : PrefillMatrix {
  Operand in;
  Store store;
  int out_stride;
  int rows;
  ExpertRuns experts;
  int band;  // how many runs go through the weights together
};

constexpr int shared_bytes(int rows) { return rows * kResultStride * static_cast<int>(sizeof(float)); }
static_assert(shared_bytes(1) >= kStages * kRowBytes);

// The epilogue. The results were transposed through shared memory, so that a warp writes one whole row at a time.
OUTRIDER_DEVICE void store_rows(const Arguments& p, const RowRun& run, int first_column) {
  constexpr int kBatch = 4;
  const auto* results = reinterpret_cast<const float*>(dynamic_shared());
  const int lane = lane_index();
  const int warp = warp_index();
  const bool floats = p.store <= Store::AddToFloats;
  const int column = first_column + 4 * lane;
  if (floats &&
      (p.weights.rows % 4 != 0 || p.out_stride % 4 != 0 || reinterpret_cast<std::uintptr_t>(p.out) % 16 != 0)) {
    for (int i = thread_index(); i < run.row_count * kColumns; i += kThreads) {
      if (first_column + i % kColumns >= p.weights.rows) continue;
      float& out =
          static_cast<float*>(p.out)[(run.first_row + i / kColumns) * p.out_stride + first_column + i % kColumns];
      out = results[i / kColumns * kResultStride + i % kColumns] + (p.store == Store::AddToFloats ? out : 0);
    }
    return;
  }
  if (column >= p.weights.rows) return;
  // Four neighbouring halves of an operand are two pairs, 8 columns apart.
  const int first_pair = floats ? 4 * lane : prefill_column(4 * lane);
  const int second_pair = first_pair + (floats ? 2 : 8);
  for (int first = warp * kBatch; first < run.row_count; first += kWarps * kBatch) {
    const auto offset = [&](int i) {
      return static_cast<std::size_t>(run.first_row + first + i) * p.out_stride + column;
    };
    std::array<float4, kBatch> old{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= run.row_count) break;
      if (p.store == Store::AddToFloats) old[i] = at<float4>(static_cast<float*>(p.out) + offset(i));
      if (p.store == Store::TimesGate) at<uint2>(&old[i]) = at<uint2>(static_cast<half*>(p.out) + offset(i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= run.row_count) break;
      float2 a = at<float2>(results + (first + i) * kResultStride + first_pair);
      float2 b = at<float2>(results + (first + i) * kResultStride + second_pair);
      if (floats) {
        at<float4>(static_cast<float*>(p.out) + offset(i)) = {old[i].x + a.x, old[i].y + a.y, old[i].z + b.x,
                                                              old[i].w + b.y};
        continue;
      }
      if (p.store == Store::TimesGate) {
        const float2 first_gates = __half22float2(as_halves(__float_as_uint(old[i].x)));
        const float2 second_gates = __half22float2(as_halves(__float_as_uint(old[i].y)));
        a = {a.x * silu(first_gates.x), a.y * silu(first_gates.y)};
        b = {b.x * silu(second_gates.x), b.y * silu(second_gates.y)};
      }
      at<uint2>(static_cast<half*>(p.out) + offset(i)) = {pack_halves(a.x, a.y), pack_halves(b.x, b.y)};
    }
  }
}

// Gives this block's tiles and its run. Blocks cross the weights one band of runs at a time, whose rows stay in L2.
OUTRIDER_DEVICE int2 find_place(const Arguments& p) {
  const int parts = static_cast<int>(gridDim.x);
  const int first_run = static_cast<int>(blockIdx.y) / p.band * p.band;
  const int runs = min(p.band, static_cast<int>(gridDim.y) - first_run);
  const int index = (static_cast<int>(blockIdx.y) - first_run) * parts + block_index();
  return {index / runs, first_run + index % runs};
}

template <WeightType Type, int Rows>
__global__ void __launch_bounds__(kThreads, Rows < 128 ? 2 : 1)
    prefill_mma_kernel(const __grid_constant__ Arguments p) {
  constexpr int kSlabs = chunk_columns(Type) / kSlab;
  constexpr int kUnrolled = is_generic(Type) ? 1 : kSlabs;  // generic types are too many to unroll
  constexpr int kChunksAhead = 8 / kSlabs;
  pdl_wait();
  pdl_trigger();
  const auto [part, run_index] = find_place(p);
  const int first_row = run_index * Rows;
  const RowRun run =
      p.experts.runs != nullptr ? p.experts.runs[run_index] : RowRun{0, first_row, min(Rows, p.rows - first_row)};
  if (run.row_count == 0) return;
  const int lane = lane_index();
  const int slabs = ceil_div(p.in.width, kSlab);
  const std::byte* tile =
      p.weights.tile(min(part * kWarps + warp_index(), p.weights.tiles - 1), p.slots.of(run.expert));
  prefetch(tile, min(kChunksAhead, p.weights.chunks) * chunk_bytes(Type));

  const int own_row = thread_index() / 8;
  std::array<Word, Rows / kPassRows> sources;
#pragma unroll
  for (int pass = 0; pass < Rows / kPassRows; ++pass) {
    const int row = run.first_row + min(pass * kPassRows + own_row, run.row_count - 1);
    sources[pass] =
        (p.experts.sources != nullptr ? p.experts.sources[row] : row) * operand_stride(p.in.width) * sizeof(half) +
        lane % 8 * 16;
  }
  const auto stage = [](int slab) { return dynamic_shared() + slab % kStages * Rows * kRowBytes; };
  const auto request = [&](int slab) {
    std::byte* to = stage(slab) + own_row * kRowBytes + (lane % 8 ^ own_row % 8) * 16;
#pragma unroll
    for (int pass = 0; pass < Rows / kPassRows; ++pass) {
      if (slab < slabs) cp_async(to + pass * kPassRows * kRowBytes, p.in.data + slab * kRowBytes + sources[pass]);
    }
    cp_async_commit();
  };
  for (int slab = 0; slab < kStages - 1; ++slab) request(slab);

  std::array<Sums, Rows / 8> sums{};
  Slab<Type> packed(tile, 0, lane);
#pragma unroll kUnrolled
  for (int slab = 0; slab < slabs; ++slab) {
    const std::array weights{fragments(packed, 0), fragments(packed, 1)};
    const unsigned next = slab + 1;
    packed = Slab<Type>(tile + min(next / kSlabs, p.weights.chunks - 1U) * chunk_bytes(Type), next % kSlabs, lane);
    if (const int later = slab / kSlabs + kChunksAhead; slab % kSlabs == 0 && later < p.weights.chunks) {
      prefetch(tile + later * chunk_bytes(Type), chunk_bytes(Type));
    }
    cp_async_wait<kStages - 2>();
    __syncthreads();
    request(slab + kStages - 1);
    multiply_block<false>(sums, weights[0], stage(slab), 0);
    multiply_block<false>(sums, weights[1], stage(slab), 1);
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < Rows / 8; ++n) {
    store_sums(reinterpret_cast<float*>(dynamic_shared()) + 8 * n * kResultStride + warp_index() * kTileRows,
               kResultStride, sums[n]);
  }
  __syncthreads();
  store_rows(p, run, part * kColumns);
}

}  // namespace

void launch_prefill_mma(Context& context, const PrefillGemm& gemm) {
  const int rows = context.size.rows;
  const bool dense = gemm.experts.runs == nullptr;
  const Arguments arguments{gemm.matrices[0],     gemm.in, gemm.store, gemm.out_stride, rows, gemm.experts,
                            dense ? kBandRuns : 1};
  const int parts = ceil_div(arguments.weights.tiles, kWarps);
  // Short runs are taken if long ones would leave SMs idle.
  const int filling = std::min(rows, rows * parts / context.card.sm_count);
  const int run_rows = dense ? (filling > 96 ? 128 : 64) : gemm.experts.most_rows;
  const Grid grid{dim3(parts, dense ? ceil_div(rows, run_rows) : gemm.experts.count), kThreads, shared_bytes(run_rows)};
  with_type<true>(arguments.weights.type, [&](auto tag) {
    constexpr WeightType kType = decltype(tag)::kType;
    context.launch(run_rows == 64 ? prefill_mma_kernel<kType, 64> : prefill_mma_kernel<kType, 128>, grid, arguments);
  });
}

}  // namespace outrider::ops::cuda
