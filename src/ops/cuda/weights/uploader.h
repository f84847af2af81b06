// Uploads weights from a mapped file and repacks them into tiles. Threads fill one pinned buffer while the other
// crosses the bus.
#pragma once

#include <array>
#include <cstddef>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"

namespace outrider::ops::cuda {

class Uploader {
 public:
  Uploader();
  // See Device::write_matrix().
  void write(Context& context, const Matrix& to, int index, int first_row, const MatrixData& from);

 private:
  struct HostBuffer {
    Buffer memory{nullptr, nullptr};
    Event sent;
  };

  std::array<HostBuffer, 2> buffers_;
  Buffer staged_;
  Buffer tiled_{nullptr, nullptr};  // for matrices in host memory, which the GPU is slow to write a word at a time
  std::size_t uploads_ = 0;
};

}  // namespace outrider::ops::cuda
