// Brings experts' matrices from memory that is not pinned to the GPU. Each of a few threads fills one small pinned
// buffer while its other one crosses the bus. The GPU repacks what comes in the file's layout.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "ops/cuda/runtime/context.h"
#include "ops/cuda/runtime/handles.h"
#include "ops/offload/expert_product.h"

namespace outrider::ops::cuda {

Event make_event();
// Its kernels go before those of the steps.
Stream make_urgent_stream();

struct Move {
  Matrix to;  // one matrix, in tiles
  const std::byte* from = nullptr;
  ExpertLayout layout = ExpertLayout::Tiles;
  bool to_host = false;  // only from the file's layout
};

// One thread at a time may use it, and that need not be the device's.
class Stager {
 public:
  // No matrix has more than `largest` bytes, in either layout.
  Stager(const Card& card, int threads, std::size_t largest);
  Stager(const Stager&) = delete;
  Stager& operator=(const Stager&) = delete;
  ~Stager();

  // Returns once the sources have been read. Nothing is written before `after`, unless that is null.
  void send(std::span<const Move> moves, cudaEvent_t after = nullptr, bool on_one_thread = false);
  // The stream's later work, or the caller, waits for all that was sent.
  void hold_up(cudaStream_t stream);
  void wait();
  // Frees the GPU memory that only moves to the host need, and with `all` that of repacking too.
  void trim(bool all);

 private:
  struct Lane {
    Stream stream = make_urgent_stream();
    Context context;
    std::array<Buffer, 2> buffers{Buffer(nullptr, nullptr), Buffer(nullptr, nullptr)};
    std::array<Event, 2> sent{make_event(), make_event()};
    std::size_t turn = 0;
    bool awaited = true;  // by the stream that last asked
    Buffer stored{nullptr, nullptr};
    Buffer tiled{nullptr, nullptr};
  };

  void send_run(Lane& lane, std::span<const Move> run) const;

  int card_index_ = 0;
  std::size_t buffer_bytes_;
  std::vector<std::unique_ptr<Lane>> lanes_;
};

}  // namespace outrider::ops::cuda
