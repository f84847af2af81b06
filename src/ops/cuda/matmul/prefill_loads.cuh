// The loading warps of Hopper's prefill GEMM, and the rings in shared memory through which they hand jobs, weights and
// rows to the warps that multiply. A stage of weights is one chunk of each tile, and a stage of rows is one slab.
#pragma once

#include "ops/cuda/matmul/prefill_wgmma.h"
#include "ops/cuda/primitives/instructions.cuh"

namespace outrider::ops::cuda::prefill {

inline constexpr int kJobStages = 4;
inline constexpr int kGatherWarps = 3;

struct alignas(16) Job {
  int part;
  int expert;
  int first_row;
  int row_count;  // 0 after the block's last job
};

// One side's place in a ring. Each stage has a barrier that says it is full, and one that says it is empty.
template <int Index>
struct Ring {
  int stage = 0;
  Word parity = 0;

  OUTRIDER_DEVICE Word full() const { return shared_address(dynamic_shared()) + (Index * kMostStages + stage) * 16; }
  OUTRIDER_DEVICE Word empty() const { return full() + 8; }
  OUTRIDER_DEVICE void wait_until_full() const { wait_for_phase(full(), parity); }
  OUTRIDER_DEVICE void wait_until_empty() const { wait_for_phase(empty(), parity ^ 1); }
  OUTRIDER_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
  OUTRIDER_DEVICE static void open(int stage, int writers, int readers) {
    ptx::mbarrier_init(barrier_at(Ring{stage}.full()), writers);
    ptx::mbarrier_init(barrier_at(Ring{stage}.empty()), readers);
  }
};

using RowRing = Ring<0>;
using WeightRing = Ring<1>;
using JobRing = Ring<2>;

OUTRIDER_DEVICE void release(Word barrier) {
  if (lane_index() == 0) arrive(barrier);
}

OUTRIDER_DEVICE Job& job_at(const JobRing& ring) {
  return reinterpret_cast<Job*>(dynamic_shared() + 3 * kMostStages * 16)[ring.stage];
}

OUTRIDER_DEVICE Job read_job(const JobRing& ring) {
  ring.wait_until_full();
  return job_at(ring);
}

OUTRIDER_DEVICE void release_job(JobRing& ring) {
  __syncwarp();
  release(ring.empty());
  ring.advance(kJobStages);
}

struct TilePlace {
  int matrix;
  int tile;  // may lie past the matrix's end
};

OUTRIDER_DEVICE TilePlace locate(const WgmmaGemm& p, int tile) {
  if (p.store == Store::Gated) return {tile % 2, tile / 2};
  int matrix = 0;
#pragma unroll
  for (int i = 1; i < kMaxProjections; ++i) matrix += i < p.count && tile >= p.matrices[i].first_tile ? 1 : 0;
  return {matrix, tile - p.matrices[matrix].first_tile};
}

// Dense jobs cross the weights one band of runs at a time, whose rows stay in L2.
OUTRIDER_DEVICE Job find_job(const WgmmaGemm& p, int index) {
  if (index >= p.parts * p.run_count) return {};
  if (p.experts.runs != nullptr) {
    const RowRun run = p.experts.runs[index / p.parts];
    return {index % p.parts, run.expert, run.first_row, run.row_count};
  }
  const int first_run = index / (p.band * p.parts) * p.band;
  const int runs = min(p.band, p.run_count - first_run);
  const int within = index - first_run * p.parts;
  const int first_row = (first_run + within % runs) * p.run_rows;
  return {within / runs, 0, first_row, min(p.run_rows, p.rows - first_row)};
}

template <BlockShape Shape>
OUTRIDER_DEVICE std::byte* row_stage(const WgmmaGemm& p, int stage) {
  return dynamic_shared() + Shape.rows_offset() + stage * p.run_rows * kSlabRowBytes;
}

template <BlockShape Shape>
OUTRIDER_DEVICE std::byte* weight_stage(const WgmmaGemm& p, int stage, int tile, int chunk_size) {
  return row_stage<Shape>(p, p.row_stages) + (stage * Shape.tiles() + tile) * chunk_size;
}

// A lane loads one tile. Dense weights depend on no earlier kernel, so they do not wait for it.
template <BlockShape Shape>
OUTRIDER_DEVICE void load_weights(const WgmmaGemm& p) {
  const int lane = lane_index();
  const int blocks = static_cast<int>(gridDim.x);
  const int chunk_size = p.matrices[0].weights.chunk_size;
  if (p.experts.runs != nullptr && !p.beside_previous) pdl_wait();
  JobRing jobs;
  WeightRing ring;
  for (int index = block_index();;) {
    const Job job = find_job(p, index);
    jobs.wait_until_empty();
    if (lane == 0) job_at(jobs) = job;
    release(jobs.full());
    jobs.advance(kJobStages);
    if (job.row_count == 0) return;
    const TilePlace place = locate(p, job.part * Shape.tiles() + lane);
    const Tiles& weights = p.matrices[place.matrix].weights;
    const bool loads = lane < Shape.tiles() && place.tile < weights.tiles;
    const int bytes = __popc(__ballot_sync(kAllLanes, loads)) * chunk_size;
    const std::byte* from = weights.tile(place.tile, p.matrices[place.matrix].slots.of(job.expert));
    const int chunks = p.matrices[0].weights.chunks;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, from += chunk_size) {
      ring.wait_until_empty();
      fence_async_proxy();  // or TMA could overtake the reads of the stage
      if (lane == 0) expect_bytes(ring.full(), bytes);
      __syncwarp();
      if (loads) tma_load(weight_stage<Shape>(p, ring.stage, lane, chunk_size), from, chunk_size, ring.full());
      ring.advance(p.weight_stages);
    }
    // Experts' runs differ in length, so a block takes the next job that is left.
    if (p.experts.taken_jobs == nullptr) {
      index += blocks;
    } else {
      index = blocks + __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(p.experts.taken_jobs, 1) : 0, 0);
    }
  }
}

template <BlockShape Shape>
OUTRIDER_DEVICE void load_rows(const WgmmaGemm& p) {
  JobRing jobs;
  RowRing ring;
  for (Job job = read_job(jobs); job.row_count > 0; job = read_job(jobs)) {
    release_job(jobs);
    const int rows = round_up(job.row_count, p.box_rows);
#pragma unroll 1
    for (int slab = 0; slab < p.slabs; ++slab) {
      ring.wait_until_empty();
      if (elect_lane()) {
        expect_bytes(ring.full(), rows * kSlabRowBytes);
#pragma unroll 1
        for (int row = 0; row < rows; row += p.box_rows) {
          const std::int32_t corner[] = {slab * kSlab, job.first_row + row};
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                    row_stage<Shape>(p, ring.stage) + row * kSlabRowBytes, &p.row_map, corner,
                                    barrier_at(ring.full()));
        }
      }
      ring.advance(p.row_stages);
    }
  }
}

// Eight threads copy a row. The rows past a run's end keep what they held, and their sums are never stored.
template <BlockShape Shape, int MostRows>
OUTRIDER_DEVICE void gather_rows(const WgmmaGemm& p, int thread) {
  constexpr int kPassRows = kGatherWarps * kWarp / 8;
  constexpr int kPasses = ceil_div(MostRows, kPassRows);
  const int own_row = thread / 8;
  const int own_offset = own_row * kSlabRowBytes + (thread % 8 ^ own_row % 8) * 16;
  JobRing jobs;
  RowRing ring;
  for (Job job = read_job(jobs); job.row_count > 0; job = read_job(jobs)) {
    release_job(jobs);
    std::array<Word, kPasses> sources;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = job.first_row + min(pass * kPassRows + own_row, job.row_count - 1);
      sources[pass] = (p.experts.sources != nullptr ? p.experts.sources[row] : row) * 2 * operand_stride(p.in.width);
    }
    const int rows_left = job.row_count - own_row;
    const std::byte* from = p.in.data + thread % 8 * 16;
#pragma unroll 1
    for (int slab = 0; slab < p.slabs; ++slab, from += kSlabRowBytes) {
      ring.wait_until_empty();
      std::byte* to = row_stage<Shape>(p, ring.stage);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass % 3 == 1 && pass * kPassRows >= job.row_count) break;
        // Twelve rows further on, the swizzle differs in one bit.
        const int offset = (own_offset ^ pass % 2 * 64) + pass * kPassRows * kSlabRowBytes;
        if (pass * kPassRows < rows_left) cp_async(to + offset, from + sources[pass]);
      }
      cp_async_arrive(ring.full());
      ring.advance(p.row_stages);
    }
  }
  cp_async_commit();
  cp_async_wait<0>();
}

}  // namespace outrider::ops::cuda::prefill
