// The one kernel behind every matrix product of a prompt step, dense or by expert.
#pragma once

#include <cstdint>

#include "ops/cuda/runtime/context.h"
#include "ops/experts.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

enum class Store : std::uint8_t {
  Floats,
  AddToFloats,
  Halves,  // in the order of an operand
  Gate,    // the same, times SiLU of what is there
};

// Rows that share an expert.
struct RowRun {
  int expert;
  int first_row;
  int row_count;  // 0 for the runs that this step does not need
};

struct PromptProduct {
  Tiles weights;
  Operand in;
  Store store = Store::Floats;
  void* out = nullptr;
  int out_stride = 0;
  int rows = 0;                  // for a dense product
  const RowRun* runs = nullptr;  // for a product by expert
  const int* sources = nullptr;  // the row of `in` behind each row, unless they are the same
  SlotTable slots;               // of the runs' experts
  int band = 1;                  // runs that go through the weights together
  bool beside_previous = false;  // it needs nothing from the product before it, and may run at the same time
};

// A block takes this many rows, one of two sizes.
int run_length(int rows);
void launch_product(Context& context, const PromptProduct& product, int run_rows, int run_count);
void launch_dense(Context& context, PromptProduct product);

}  // namespace outrider::ops::cuda
