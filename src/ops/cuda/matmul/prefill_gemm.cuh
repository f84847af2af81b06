// The interface of the one GEMM kernel of prefill, which serves dense matrices and, as a grouped GEMM, routed experts.
#pragma once

#include <cstdint>

#include "ops/cuda/runtime/context.h"
#include "ops/experts.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

enum class Store : std::uint8_t {
  Floats,
  AddToFloats,
  Halves,  // in the order of prefill_column()
  Gate,    // likewise, but multiplied by SiLU of the value already there
};

// One block's range of rows, which all go to the same expert.
struct RowRun {
  int expert;
  int first_row;
  int row_count;  // 0 for the runs that this step does not need
};

struct PrefillGemm {
  Tiles weights;
  Operand in;
  Store store = Store::Floats;
  void* out = nullptr;
  int out_stride = 0;
  int rows = 0;                  // if it is dense
  const RowRun* runs = nullptr;  // if it is grouped by expert
  const int* sources = nullptr;  // the row of `in` behind each row, unless they are the same
  SlotTable slots;               // of the runs' experts
  int band = 1;                  // how many runs go through the weights together
  bool beside_previous = false;  // it may overlap the previous GEMM, whose result only Store::Gate reads
};

// A block takes a run of up to kShortRun, 64 or 128 rows. The choice changes no bit.
inline constexpr int kShortRun = 32;
bool has_short_runs(const Card& card, WeightType type);
void launch_prefill_gemm(Context& context, const PrefillGemm& gemm, int run_rows, int run_count);
void launch_dense(Context& context, PrefillGemm gemm);

}  // namespace outrider::ops::cuda
