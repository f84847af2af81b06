#include "ops/cuda/weights/uploader.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "formats/load_threads.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/runtime/memory.h"

namespace outrider::ops::cuda {
namespace {

constexpr std::size_t kBufferBytes = std::size_t{32} << 20;
constexpr std::size_t kThreadBytes = std::size_t{4} << 20;

// One thread cannot fault pages in as fast as the bus takes them.
void copy_in_parallel(std::byte* to, std::span<const std::byte> from) {
  on_load_threads((from.size() + kThreadBytes - 1) / kThreadBytes, [&](std::size_t piece) {
    const std::size_t at = piece * kThreadBytes;
    std::memcpy(to + at, from.data() + at, std::min(kThreadBytes, from.size() - at));
  });
}

bool is_on_host(const std::byte* memory) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory));
  return attributes.type == cudaMemoryTypeHost;
}

}  // namespace

Uploader::Uploader() : staged_(allocate_zeroed(kBufferBytes)) {
  for (HostBuffer& buffer : buffers_) {
    buffer.memory = allocate_for_copies(kBufferBytes);
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    buffer.sent.reset(event);
  }
}

void Uploader::write(Context& context, const Matrix& to, int index, int first_row, const MatrixData& from) {
  const std::size_t stride = row_bytes(to.type, to.columns);
  const Tiles tiles(to);
  const std::size_t tile_bytes = tiles.tile_bytes();
  const int buffer_rows = static_cast<int>(kBufferBytes / std::max(tile_bytes, stride * kTileRows)) * kTileRows;
  const bool on_host = is_on_host(to.data);
  if (on_host && !tiled_) tiled_ = allocate_zeroed(kBufferBytes);
  for (int done = 0; done < from.rows;) {
    const int matrix = index + (first_row + done) / to.rows;
    const int row = (first_row + done) % to.rows;
    int rows = std::min(buffer_rows, from.rows - done);
    if (to.rows % kTileRows != 0) rows = std::min(rows, to.rows - row);  // the next matrix starts a new tile

    const HostBuffer& buffer = buffers_[uploads_++ % buffers_.size()];
    check(cudaEventSynchronize(buffer.sent.get()));
    copy_in_parallel(buffer.memory.get(), from.bytes.subspan(done * stride, rows * stride));
    check(cudaMemcpyAsync(staged_.get(), buffer.memory.get(), rows * stride, cudaMemcpyHostToDevice, context.stream));
    check(cudaEventRecord(buffer.sent.get(), context.stream));
    const int first_tile = matrix * tiles.tiles + row / kTileRows;
    if (on_host) {
      Matrix beside = to;
      beside.data = tiled_.get();
      repack(context, beside, 0, staged_.get(), rows);
      check(cudaMemcpyAsync(tiles.tile(first_tile), beside.data, ceil_div(rows, kTileRows) * tile_bytes,
                            cudaMemcpyDeviceToHost, context.stream));
    } else {
      repack(context, to, first_tile, staged_.get(), rows);
    }
    done += rows;
  }
}

}  // namespace outrider::ops::cuda
