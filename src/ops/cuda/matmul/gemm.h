// The dense products of a tree step. Steps of few rows take the narrow schedule (small_m.h) and the others the
// wide one (large_m.h). Both add in one order, which follows from each matrix alone (sum_order.h).
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "ops/project.h"
#include "ops/sum_order.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

class Context;
struct QuantSlab;

enum class Output : std::uint8_t { Floats, Gated, Residual, NewResidual };

struct Product {
  Output output = Output::Floats;
  Tiles weights;
  Tiles up;             // Gated
  void* out = nullptr;  // floats, or FP16 if Gated
  int out_stride = 0;
};

constexpr int matrices_of(const Product& product) { return product.output == Output::Gated ? 2 : 1; }
constexpr bool writes_residual(const Product& product) { return product.output >= Output::Residual; }

constexpr SplitK split_k(const Product& product, int columns) {
  return ops::split_k(product.weights.tiles, product.weights.chunks, columns, matrices_of(product));
}

// Extra blocks round the normed residual for the routed experts, which saves a launch.
struct Rounding {
  const float* norm = nullptr;
  QuantSlab* quants = nullptr;
  float* deferred_scales = nullptr;  // what each row of the FP16 operand is still to be multiplied by
};

struct TreeProducts {
  Operand in;
  int rows = 0;
  int count = 0;
  std::array<Product, kMaxProjections> products;
  Residual residual;  // written by Output::Residual, read by `rounding`
  Rounding rounding;

  [[nodiscard]] std::span<const Product> all() const { return std::span(products).first(count); }
};

// The generic types have kernels of their own, and no lean schedule.
inline bool has_generic_type(const TreeProducts& work) {
  return std::ranges::any_of(work.products,
                             [](const Product& p) { return is_generic(p.weights.type) || is_generic(p.up.type); });
}

void launch_products(Context& context, const TreeProducts& work);

}  // namespace outrider::ops::cuda
