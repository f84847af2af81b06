#pragma once

#include "ops/cuda/runtime/context.h"
#include "ops/sparse_attention.h"

namespace outrider::ops::cuda {

void attend_sparse(Context& context, const SparseAttention& op);

}  // namespace outrider::ops::cuda
