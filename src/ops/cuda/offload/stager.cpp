#include "ops/cuda/offload/stager.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>

#include "formats/load_threads.h"
#include "ops/cuda/operators.h"
#include "ops/cuda/runtime/memory.h"

namespace outrider::ops::cuda {
namespace {

constexpr int kMostLanes = 8;
// Such buffers stay in the CPU's caches, and are long enough for the bus.
constexpr std::size_t kBufferBytes = std::size_t{2} << 20;

std::size_t bytes_in(const Matrix& matrix, ExpertLayout layout) {
  return matrix.rows / kTileRows * tile_stride(matrix, layout);
}

// Moves of one kind to neighbouring places share a buffer and a copy.
std::vector<std::span<const Move>> cut_into_runs(std::span<const Move> moves, std::size_t buffer_bytes) {
  std::vector<std::span<const Move>> runs;
  while (!moves.empty()) {
    const Move& first = moves.front();
    const std::size_t tiled = bytes_in(first.to, ExpertLayout::Tiles);
    const std::size_t most = std::min(moves.size(), buffer_bytes / std::max(tiled, bytes_in(first.to, first.layout)));
    const auto continues = [&](std::size_t i) {
      const Move& move = moves[i];
      return move.to.data == first.to.data + i * tiled && move.to.type == first.to.type &&
             move.to.rows == first.to.rows && move.to.columns == first.to.columns && move.layout == first.layout &&
             move.to_host == first.to_host;
    };
    std::size_t length = 1;
    while (length < most && continues(length)) ++length;
    runs.push_back(moves.first(length));
    moves = moves.subspan(length);
  }
  return runs;
}

}  // namespace

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return Event(event);
}

Stream make_urgent_stream() {
  int urgent = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &urgent));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent));
  return Stream(stream);
}

Stager::Stager(const Card& card, int threads, std::size_t largest) : buffer_bytes_(std::max(largest, kBufferBytes)) {
  check(cudaGetDevice(&card_index_));
  for (int i = 0; i < std::clamp(threads, 1, kMostLanes); ++i) {
    Lane& lane = *lanes_.emplace_back(std::make_unique<Lane>());
    lane.context.card = card;
    lane.context.stream = lane.stream.get();
    for (Buffer& buffer : lane.buffers) buffer = allocate_for_copies(buffer_bytes_);
  }
}

Stager::~Stager() {
  for (const auto& lane : lanes_) cudaStreamSynchronize(lane->stream.get());
}

void Stager::send_run(Lane& lane, std::span<const Move> run) const {
  const Move& first = run.front();
  const std::size_t size = bytes_in(first.to, first.layout);
  const std::size_t turn = ++lane.turn % 2;
  std::byte* buffer = lane.buffers[turn].get();
  cudaStream_t stream = lane.stream.get();
  check(cudaEventSynchronize(lane.sent[turn].get()));
  for (std::size_t i = 0; i < run.size(); ++i) std::memcpy(buffer + i * size, run[i].from, size);
  const bool repacks = first.layout == ExpertLayout::File;
  if (repacks && !lane.stored) lane.stored = allocate_zeroed(buffer_bytes_);
  if (first.to_host && !lane.tiled) lane.tiled = allocate_zeroed(buffer_bytes_);
  check(cudaMemcpyAsync(repacks ? lane.stored.get() : first.to.data, buffer, run.size() * size, cudaMemcpyHostToDevice,
                        stream));
  if (repacks) {
    Matrix tiles = first.to;
    if (first.to_host) tiles.data = lane.tiled.get();
    repack(lane.context, tiles, 0, lane.stored.get(), tiles.rows * static_cast<int>(run.size()));
  }
  if (first.to_host) {
    check(cudaMemcpyAsync(first.to.data, lane.tiled.get(), run.size() * bytes_in(first.to, ExpertLayout::Tiles),
                          cudaMemcpyDeviceToHost, stream));
  }
  check(cudaEventRecord(lane.sent[turn].get(), stream));
  lane.awaited = false;
}

void Stager::send(std::span<const Move> moves, cudaEvent_t after, bool on_one_thread) {
  const std::vector<std::span<const Move>> runs = cut_into_runs(moves, buffer_bytes_);
  std::vector<std::exception_ptr> errors(std::min(on_one_thread ? 1 : lanes_.size(), runs.size()));
  std::atomic<std::size_t> next = 0;
  on_load_threads(errors.size(), [&](std::size_t index) {
    try {
      Lane& lane = *lanes_[index];
      check(cudaSetDevice(card_index_));
      if (after != nullptr) check(cudaStreamWaitEvent(lane.stream.get(), after));
      for (std::size_t i = next++; i < runs.size(); i = next++) send_run(lane, runs[i]);
    } catch (...) {
      errors[index] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void Stager::hold_up(cudaStream_t stream) {
  for (const auto& lane : lanes_) {
    if (!lane->awaited) check(cudaStreamWaitEvent(stream, lane->sent[lane->turn % 2].get()));
    lane->awaited = true;
  }
}

void Stager::wait() {
  for (const auto& lane : lanes_) {
    if (!lane->awaited) check(cudaStreamSynchronize(lane->stream.get()));
    lane->awaited = true;
  }
}

void Stager::trim(bool all) {
  for (const auto& lane : lanes_) {
    lane->tiled.reset();
    if (all) lane->stored.reset();
  }
}

}  // namespace outrider::ops::cuda
