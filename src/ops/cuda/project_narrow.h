// The one kernel behind every dense product of a tree step.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/cuda/ring_layout.h"
#include "ops/project.h"

namespace outrider::ops::cuda {

struct LevelSlab;

enum class Output : std::uint8_t { Floats, Gated, Residual, NewResidual };

struct Product {
  Output output = Output::Floats;
  Tiles weights;
  Tiles up;             // Gated
  void* out = nullptr;  // floats, or FP16 if Gated
  int out_stride = 0;
};

// Extra blocks round the normed residual for the routed experts, which saves a launch.
struct Rounding {
  const float* norm = nullptr;
  LevelSlab* levels = nullptr;
  float* deferred_scales = nullptr;  // what each row of the FP16 operand is still to be multiplied by
};

struct TreeProducts {
  Operand in;
  int rows = 0;
  int count = 0;
  std::array<Product, kMaxProjections> products;
  Residual residual;  // written by Output::Residual, read by `rounding`
  Rounding rounding;
};

// The lean schedules lack the coded types.
inline bool has_coded_type(const TreeProducts& work) {
  return std::ranges::any_of(work.products,
                             [](const Product& p) { return is_coded(p.weights.type) || is_coded(p.up.type); });
}

void launch_products(Context& context, const TreeProducts& work);

// A block's shared memory: barriers, each row's scale, its range, partial sums, old residuals, lists of chunks, rings.
inline constexpr int kScalesOffset = kBarrierBytes;
inline constexpr int kRangeOffset = kScalesOffset + 2 * kGroupRows * static_cast<int>(sizeof(float));
inline constexpr int kPartialsOffset = kRangeOffset + 32;

constexpr int matrices_of(const Product& product) { return product.output == Output::Gated ? 2 : 1; }
constexpr bool writes_residual(const Product& product) { return product.output >= Output::Residual; }

// One product's blocks.
struct Share {
  int first_block = 0;
  int tiles = 0;
  int longer_blocks = 0;  // the first blocks have one tile more
  int slices = 0;
  int teams = 0;
};

struct ProductArguments {
  TreeProducts work;
  std::array<Share, kMaxProjections> shares;
  int product_blocks;
  int row_blocks;
  int block_rows;
  int inputs_offset;
  int lists_offset;
  int list_length;
  RingLayout ring;
  float inverse_width;
  int row_bits;  // of the rows that a block has at most
  MainWeights next;
  int last_wave;
  int next_bytes;  // of each of their tiles, to prefetch
};

struct ProductPlan {
  ProductArguments arguments;
  Grid grid;  // its footprint is a half for the lean schedule
};

ProductPlan plan_products(Context& context, const TreeProducts& work);

}  // namespace outrider::ops::cuda
