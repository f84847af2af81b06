#pragma once

#include <array>
#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

// Moves weights from a mapped file into tiles: threads fill one pinned buffer while the other crosses the bus.
class Uploader {
 public:
  Uploader();
  void write(Context& context, const Matrix& to, int index, int first_row, const MatrixData& from);

 private:
  struct Slot {
    Pinned<std::byte> memory;
    Event sent;
  };

  std::array<Slot, 2> slots_;
  Buffer staged_;
  Buffer tiled_{nullptr, nullptr};  // for matrices in host memory, which the GPU is slow to write a word at a time
  std::size_t turn_ = 0;
};

}  // namespace outrider::ops::cuda
