// Hopper's prefill GEMM, a persistent kernel with specialised warps. One warp takes the block's jobs and loads their
// weights by TMA, up to three load their rows, and the other warpgroups dequantise and multiply. Rings in shared
// memory join them, so the next job's loads run during a job's epilogue. Each sum is one chain of MMAs along K.
#include "ops/cuda/matmul/prefill_wgmma.h"

#include <algorithm>

#include "ops/cuda/matmul/prefill_stores.cuh"
#include "ops/cuda/primitives/wgmma_widths.cuh"
#include "ops/cuda/weights/codecs.cuh"

namespace outrider::ops::cuda {
namespace prefill {
namespace {

// One kernel serves every type, and finds the codec as it runs. This stands for its type.
constexpr WeightType kAnyType = WeightType::Q4_0;

// The place of a warp that multiplies.
struct Reader {
  int warp;
  RowRing rows;
  WeightRing weights;
};

template <WeightType Type, int Tiles>
OUTRIDER_DEVICE std::array<Slab<Type>, Tiles> load_slabs(const std::byte* chunks, int slab, int lane) {
  if constexpr (Tiles == 1) {
    return {Slab<Type>(chunks, slab, lane)};
  } else {
    return {Slab<Type>(chunks, slab, lane), Slab<Type>(chunks + chunk_bytes(Type), slab, lane)};
  }
}

// The WGMMAs of 32 columns run while the warp dequantises the next 32.
template <WeightType Type, BlockShape Shape, int Rows, bool Unrolled>
OUTRIDER_DEVICE void multiply(const WgmmaGemm& p, auto& sums, Reader& reader) {
  constexpr int kSlabs = chunk_columns(Type) / kSlab;
  constexpr int kTurnSlabs = Unrolled ? kSlabs : 1;
  constexpr int kTiles = Shape.warp_tiles;
  auto& [warp, rows, weights] = reader;
  const int lane = lane_not_hoisted();
  sums = {};
  int done = 0;
  // If the loop could be skipped, the compiler would move the sums' zeroing among the WGMMAs, and serialise them.
#pragma unroll 1
  do {
    const int first = Unrolled ? 0 : done & (kSlabs - 1);
    if (first == 0) weights.wait_until_full();
    const std::byte* own = weight_stage<Shape>(p, weights.stage, warp * kTiles, chunk_bytes(Type));
    Word previous_rows = 0;
#pragma unroll
    for (int slab = 0; slab < kTurnSlabs; ++slab) {
      const std::array packed = load_slabs<Type, kTiles>(own, first + slab, lane);
      const Word address = shared_address(row_stage<Shape>(p, rows.stage));
      rows.wait_until_full();
      if (p.gathers) fence_async_proxy();
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        std::array<std::array<Fragment, 2>, kTiles> a;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) a[tile] = fragments(packed[tile], block);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int k = i / kTiles;
          wgmma_first<Rows>(sums[i % kTiles], a[i % kTiles][k], describe_rows(address, 64 * block + 32 * k));
        }
        wgmma_commit();
        if (block == 1 && slab == kTurnSlabs - 1) break;
        wgmma_wait<1>();
        if (block == 0 && slab > 0) release(previous_rows);
      }
      previous_rows = rows.empty();
      rows.advance(p.row_stages);
    }
    if (first + kTurnSlabs == kSlabs) {
      release(weights.empty());
      weights.advance(p.weight_stages);
    }
    // Fragments in use across a turn of the loop would hold their registers throughout the kernel, for every width.
    wgmma_wait<0>();
    release(previous_rows);
    done += kTurnSlabs;
  } while (done < p.slabs);
#pragma unroll
  for (auto& tile : sums) pin(tile);
}

template <WeightType Type, BlockShape Shape, int Width, int... Wider>
OUTRIDER_DEVICE void multiply_job(const WgmmaGemm& p, int count, auto& sums, Reader& reader) {
  if constexpr (sizeof...(Wider) > 0) {
    if (count > Width) return multiply_job<Type, Shape, Wider...>(p, count, sums, reader);
  }
  if constexpr (Type == kAnyType) {
    sums = {};
    with_type<true>(p.matrices[0].weights.type,
                    [&](auto tag) { multiply<decltype(tag)::kType, Shape, Width, false>(p, sums, reader); });
  } else {
    multiply<Type, Shape, Width, true>(p, sums, reader);
  }
}

template <WeightType Type, BlockShape Shape, int... Widths>
OUTRIDER_DEVICE void multiply_jobs(const WgmmaGemm& p, int warp) {
  JobRing jobs;
  Reader reader{warp};
  while (true) {
    const int count = __shfl_sync(kAllLanes, read_job(jobs).row_count, 0);
    if (count == 0) return;
    std::array<std::array<Sums, std::max({Widths...}) / 8>, Shape.warp_tiles> sums;
    multiply_job<Type, Shape, Widths...>(p, count, sums, reader);
    // The job is read again, since holding it would take registers from the main loop.
    const Job job = job_at(jobs);
    release_job(jobs);
    store_job<Shape, Type == kAnyType>(p, {job.part, 0, job.first_row, count}, sums, warp);
  }
}

template <WeightType Type, BlockShape Shape, int... Widths>
OUTRIDER_DEVICE void run_block(const WgmmaGemm& p) {
  constexpr int kLoaderRegisters = Shape.warpgroups == 4 ? 32 : (Shape.warp_tiles == 2 ? 40 : 56);
  constexpr int kRegisters = Shape.warpgroups == 4 ? 112 : (504 - kLoaderRegisters) / 2;
  const int warp = warp_index();
  const int row_warps = p.gathers ? kGatherWarps : 1;
  if (const int stage = thread_index(); stage < kMostStages) {
    RowRing::open(stage, p.gathers ? kGatherWarps * kWarp : 1, Shape.warps());
    WeightRing::open(stage, 1, Shape.warps());
    JobRing::open(stage, 1, Shape.warps() + row_warps);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp < Shape.warps()) {
    if constexpr (Shape.warpgroups > 1) take_registers<kRegisters>();
    multiply_jobs<Type, Shape, Widths...>(p, warp);
  } else {
    if constexpr (Shape.warpgroups > 1) give_up_registers<kLoaderRegisters>();
    const int loader = warp - Shape.warps();
    if (loader == kGatherWarps) return load_weights<Shape>(p);
    if (loader >= row_warps) return;
    if (!p.gathers) asm volatile("prefetch.tensormap [%0];" ::"l"(&p.row_map));
    // No store comes before its rows, so this wait serves the whole block.
    if (!p.beside_previous) pdl_wait();
    pdl_trigger();
    if (p.gathers) {
      gather_rows<Shape, std::max({Widths...})>(p, loader * kWarp + lane_index());
    } else {
      load_rows<Shape>(p);
    }
    // With PDL the next kernel waits for this one alone, so this one must not end before the one that it overlaps.
    if (p.beside_previous && block_index() == 0) pdl_wait();
  }
}

template <WeightType Type, int Warpgroups, int WarpTiles, int... Widths>
__global__ void __launch_bounds__(BlockShape{Warpgroups, WarpTiles}.threads(), Warpgroups == 1 ? 2 : 1)
    prefill_wgmma_kernel([[maybe_unused]] const __grid_constant__ WgmmaGemm p) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_block<Type, BlockShape{Warpgroups, WarpTiles}, Widths...>(p);
#endif
}

template <WeightType Type, int Warpgroups, int WarpTiles, int... Widths>
WgmmaKernel kernel() {
  return {prefill_wgmma_kernel<Type, Warpgroups, WarpTiles, Widths...>,
          {Warpgroups, WarpTiles},
          {Widths...},
          Type == kAnyType};
}

}  // namespace
}  // namespace prefill

std::vector<WgmmaKernel> wgmma_kernels(WeightType type) {
  using prefill::kernel;
  std::vector<WgmmaKernel> kernels;
  with_type<false>(type, [&](auto tag) {
    constexpr WeightType kType = decltype(tag)::kType;
    kernels.push_back(kernel<kType, 1, 1, 16, 32, 64, 128>());
    if constexpr (is_quantised(kType)) {
      kernels.push_back(kernel<kType, 2, 1, 128, 160, 192, 224, 256>());
      kernels.push_back(kernel<kType, 4, 1, 16, 32, 48, 64, 80, 96, 128>());
      kernels.push_back(kernel<kType, 2, 2, 32, 64, 96, 128, 144, 160>());
    }
  });
  kernels.push_back(kernel<prefill::kAnyType, 2, 1, 32, 128, 256>());
  return kernels;
}

}  // namespace outrider::ops::cuda
