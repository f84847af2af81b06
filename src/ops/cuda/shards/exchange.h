// The GPU's side of ops/shards.h. An all-gather leaves one rank's rows after another's, so a kernel must then put their
// columns side by side. A step of one row needs none, since its parts already lie so.
#pragma once

#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/project.h"
#include "ops/shards.h"

namespace outrider::ops::cuda {

// Scratch memory for an all-gather, as [rank][row][stride]. It lasts until the next one is reserved.
class Parts {
 public:
  Parts(Context& context, Collectives& ranks, int row_count, int stride_bytes)
      : rows(row_count),
        stride(stride_bytes),
        count(ranks.ranks()),
        data(context.scratch<std::byte>(Scratch::Exchanged, rank_bytes() * count)),
        ranks_(ranks) {}

  [[nodiscard]] std::size_t rank_bytes() const { return static_cast<std::size_t>(rows) * stride; }
  template <class T = std::byte>
  [[nodiscard]] T* own() const {
    return reinterpret_cast<T*>(data + ranks_.rank() * rank_bytes());
  }
  void gather(const void* from) const { ranks_.all_gather(data, static_cast<const std::byte*>(from), rank_bytes()); }
  void gather() const { gather(own()); }

  const int rows;
  const int stride;
  const int count;
  std::byte* const data;

 private:
  Collectives& ranks_;
};

// In bytes. A whole row has the first run of each rank's row, then the second of each, and so on.
struct WholeRows {
  void* data;
  int stride;
  int width;
  int run;
};
void join_parts(Context& context, const Parts& parts, const WholeRows& whole);

// Adds gathered FP32 parts to the residual. A tree step's deferred norm is part of that, and prefill's norm is not.
void add_parts(Context& context, const Parts& parts, const Residual& residual, bool overwrite);

// Gives the whole operand of which `in` is this rank's part, in scratch memory.
Operand gather_operand(Context& context, Collectives& ranks, const Operand& in, int rows, int width, int runs);

// A step of one row lets a kernel write its own columns of the residual in place, and then gathers the others'.
Residual own_columns(const Residual& residual, const Collectives& ranks);
void gather_in_place(const Residual& residual, Collectives& ranks);
void gather_in_place(float* row, int width, Collectives& ranks);

// The operators of a matrix with MatrixShard::ranks. The first takes a tree step's kernels unless `prefill`.
void project_shard(Context& context, const Project& op, int rows, bool prefill);
void project_shard(Context& context, const ProjectResidual& op);

}  // namespace outrider::ops::cuda
