// Exchanges between the ranks that share a model. They only copy bytes and never add, so they change no bit.
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>

namespace outrider::ops {

// Another rank, or the way to it, is gone. No later exchange will succeed.
class ExchangeFailed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Gather {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

// One rank's end. An exchange is work for that rank's device, in order with its operators, and may be given inside
// Device::run() or between steps. Every rank that takes part must give the same exchanges, in the same order and with
// the same sizes. A CUDA graph records the sizes, so in a tree step they must follow from padded_rows().
// Addresses are in the device's own memory, with any alignment. An exchange of no bytes does nothing.
class Collectives {
 public:
  Collectives(int rank, int ranks) : rank_(rank), ranks_(ranks) {}
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  // NCCL's waits for the CUDA graphs that recorded it, so the device must be destroyed first.
  virtual ~Collectives() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  // If not, steps must run as Device::kUnrecorded.
  [[nodiscard]] virtual bool recordable() const { return true; }

  // Leaves rank r's `from` at to + r * bytes on every rank. `from` is either its own place in `to`, or outside `to`.
  virtual void all_gather(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  // Several that do not depend on each other, which may then share a launch.
  virtual void all_gather_each(std::span<const Gather> gathers) {
    for (const auto& [to, from, bytes] : gathers) all_gather(to, from, bytes);
  }
  // Leaves the root's `data` on every rank.
  virtual void broadcast(std::byte* data, std::size_t bytes, int root) = 0;
  // Only these two ranks take part. A send may wait for its receive, and later work may overwrite what it sent.
  virtual void send(const std::byte* from, std::size_t bytes, int to_rank) = 0;
  virtual void receive(std::byte* to, std::size_t bytes, int from_rank) = 0;

  // Any thread may call this. Exchanges that wait then end, by throwing ExchangeFailed or with meaningless data.
  virtual void abort() = 0;

 private:
  int rank_;
  int ranks_;
};

}  // namespace outrider::ops
