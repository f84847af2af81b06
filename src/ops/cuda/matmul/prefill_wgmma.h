// The arguments of Hopper's prefill GEMM, and the shapes of its blocks.
#pragma once

#include <cuda.h>

#include <array>
#include <vector>

#include "ops/cuda/matmul/prefill_gemm.h"

namespace outrider::ops::cuda {

// A block has this many warpgroups that multiply, and each of their warps this many weight tiles.
struct BlockShape {
  int warpgroups;
  int warp_tiles;

  [[nodiscard]] constexpr int warps() const { return 4 * warpgroups; }
  [[nodiscard]] constexpr int tiles() const { return warps() * warp_tiles; }
  [[nodiscard]] constexpr int threads() const { return (warps() + 4) * kWarp; }
  // A warp transposes 16 rows of results at a time. The padding avoids bank conflicts.
  [[nodiscard]] constexpr int staging_stride() const { return warp_tiles * kTileRows + 4; }
  [[nodiscard]] constexpr int staging_bytes() const { return 16 * staging_stride() * 4; }
  // The barriers come first, then each warp's staging, the ring of rows and the ring of weights.
  [[nodiscard]] constexpr int rows_offset() const { return 1024 + round_up(warps() * staging_bytes(), 1024); }
};

inline constexpr int kMostStages = 16;
inline constexpr int kSlabRowBytes = 2 * kSlab;

struct WgmmaMatrix : PrefillMatrix {
  int first_tile = 0;    // among all of the launch; even
  bool aligned = false;  // its floats can be stored four at a time
};

struct WgmmaGemm {
  CUtensorMap row_map;  // of `in`, unless its rows are gathered
  std::array<WgmmaMatrix, kMaxProjections> matrices;
  int count = 0;  // with Store::Gated the tiles of the two matrices alternate
  Operand in;
  Store store = Store::Floats;
  int out_stride = 0;
  ExpertRuns experts;
  int rows = 0;
  int parts = 0;  // a job is one block's worth of tiles, for one run of rows
  int run_rows = 0;
  int run_count = 0;
  int band = 1;  // how many dense runs go through the weights together
  int slabs = 0;
  int row_stages = 0;
  int weight_stages = 0;
  int box_rows = 0;  // of the row map
  bool gathers = false;
  bool beside_previous = false;
};

// A kernel multiplies a run with the first of its widths that holds it. The choice of either changes no bit.
struct WgmmaKernel {
  void (*function)(WgmmaGemm);
  BlockShape shape;
  std::vector<int> widths;
  bool any_type;  // the others take neither Store::TimesGate nor, with two tiles a warp, unaligned floats
};

std::vector<WgmmaKernel> wgmma_kernels(WeightType type);

}  // namespace outrider::ops::cuda
