#pragma once

#include <memory>

#include "ops/copy_stream.h"
#include "ops/cuda/runtime/context.h"

namespace outrider::ops::cuda {

// Opens a second stream on the card with this index, which events order against the context's.
std::unique_ptr<CopyStream> open_copy_stream(Context& context, int card);

}  // namespace outrider::ops::cuda
