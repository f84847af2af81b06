// The GEMM of prefill, which serves dense matrices and, as a grouped GEMM, routed experts. There is no split-K: each
// sum is one chain of MMAs, so a row's bits depend on neither the block's shape nor the other rows.
#pragma once

#include <array>
#include <cstdint>

#include "ops/cuda/runtime/context.h"
#include "ops/experts.h"
#include "ops/project.h"
#include "ops/tiles/layout.h"

namespace outrider::ops::cuda {

// FP16 results are in the order of prefill_column().
enum class Store : std::uint8_t {
  Floats,
  AddToFloats,
  Halves,
  TimesGate,  // halves, multiplied by SiLU of the value already there
  Gated,      // halves; there are two matrices, and the result is that of Halves for one and TimesGate for the other
};

// A range of rows that a block takes at once. They all go to the same expert.
struct RowRun {
  int expert;
  int first_row;
  int row_count;  // 0 for the runs that this step does not need, which come last
};

struct ExpertRuns {
  const RowRun* runs = nullptr;
  int count = 0;
  int rows = 0;                  // of all runs
  int most_rows = 0;             // from expert_run_rows()
  const int* sources = nullptr;  // the row of the input behind each row, unless they are the same
  int* taken_jobs = nullptr;     // a counter for each matrix, which starts at zero
};

struct PrefillMatrix {
  Tiles weights;
  void* out = nullptr;
  SlotTable slots;  // of the runs' experts
};

struct PrefillGemm {
  Operand in;
  std::array<PrefillMatrix, kMaxProjections> matrices;
  int count = 1;
  Store store = Store::Floats;
  int out_stride = 0;
  ExpertRuns experts;            // none if it is dense
  bool beside_previous = false;  // on Hopper it overlaps the previous GEMM, whose result only TimesGate reads
};

// The longest run for a layer whose experts have this many rows on average.
int expert_run_rows(const Card& card, const FeedForward& routed, int mean_rows);
void launch_prefill_gemm(Context& context, const PrefillGemm& gemm);

// The two kernels. The first takes one matrix; the second needs WGMMA, and takes matrices of one type.
void launch_prefill_mma(Context& context, const PrefillGemm& gemm);
void launch_prefill_wgmma(Context& context, const PrefillGemm& gemm);

}  // namespace outrider::ops::cuda
