#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "formats/weight_type.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/embed.h"
#include "ops/experts.h"
#include "ops/project.h"
#include "ops/sample.h"
#include "ops/step.h"
#include "ops/tensors.h"

namespace outrider::ops {

class Drafting;
class Streams;
class Vision;
struct KeepPaths;

// Owns device memory. It must not outlive its device.
using Buffer = std::unique_ptr<std::byte[], void (*)(std::byte*)>;

class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// No more host memory can be pinned. Less may still be, and unpinned memory may be plentiful: WSL2 pins only a part.
class CannotPin : public OutOfMemory {
 public:
  using OutOfMemory::OutOfMemory;
};

// A kernel failed, and the device can do no more work in this process.
class DeviceLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct MemoryInfo {
  std::size_t free = 0;
  std::size_t total = 0;
  std::size_t context = 0;  // what a GPU's driver took for this process when the device was opened
  std::size_t display = 0;  // how much of `free` a plan should leave for a display to grow into
};

// What callers may plan by. They never ask which kind of device it is.
struct DeviceTraits {
  bool shares_host_memory = false;  // its allocations compete with the host's, as on a CPU or a GB10
  bool commits_memory = false;      // an allocation is slow, and takes all its memory at once
  bool asynchronous = false;        // the host can work while a step runs
  bool records_graphs = false;      // the first step of each size is slow
  bool batches_cheaply = false;     // a step of hundreds of rows takes little longer than one of few
  bool has_crossovers = false;      // it heeds schedules.h, so `outrider tune` has something to measure
  int max_query_group = 0;          // the most query heads for each KV head; 0 for no limit
  int max_vocabulary = 0;           // the most tokens that it can draw among; likewise
  int max_tree_rows = kMaxStepRows;
};

using StepId = std::uint64_t;
inline constexpr int kMaxQueuedSteps = 4;

class Offload;

// Work is done in the order it was given, and may still be running when a call returns.
// One thread at a time may use a device.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual DeviceTraits traits() const = 0;
  [[nodiscard]] virtual MemoryInfo memory() const = 0;
  // The most rows of a tree step with these experts, as a bucket of padded_rows(). Only shapes and types are read.
  [[nodiscard]] virtual int max_tree_rows(const Experts& /*op*/) const { return traits().max_tree_rows; }
  // Null on a device whose memory is the host's.
  virtual Offload* offload() { return nullptr; }

  // Zeroed and aligned to 256 bytes. Throws OutOfMemory.
  virtual Buffer allocate(std::size_t bytes) = 0;
  // Page-locked host memory, not zeroed, which the device can read and write at the same address. Throws CannotPin,
  // and then holds nothing more than before.
  virtual Buffer allocate_host(std::size_t bytes) = 0;
  // `from` may be reused at once.
  virtual void upload(std::byte* to, std::span<const std::byte> from) = 0;
  // Waits for the result.
  virtual void download(std::span<std::byte> to, const std::byte* from) = 0;
  // Each end is from allocate() or allocate_host(). The caller does not wait, and must keep both until wait().
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  virtual void zero(std::byte* to, std::size_t bytes) = 0;

  // For all `count` matrices; `data` is ignored.
  [[nodiscard]] virtual std::size_t matrix_bytes(const Matrix& matrix) const = 0;
  // Repacks `from` into matrix `index`, from `first_row` on, which is a multiple of 16. `from` has a multiple of 16
  // rows or ends with the matrix; with more rows than the matrix has left, it goes on into the next ones.
  virtual void write_matrix(const Matrix& to, int index, int first_row, const MatrixData& from) = 0;
  // For Operand::data and Operand::squares. Each operand has memory of its own, zeroed at first.
  [[nodiscard]] virtual std::size_t operand_bytes(int rows, int width) const = 0;
  [[nodiscard]] virtual std::size_t squares_bytes(int width) const = 0;
  [[nodiscard]] virtual DeltaBytes delta_bytes(const DeltaShape& shape) const = 0;

  // Runs `operators`, which calls apply() for the step. A device may record the calls and repeat them for a later
  // step with the same `program` (unless it is kUnrecorded), so they may depend on the step only through its kind and
  // whether it has draws. Buffers need room for padded_rows(rows) rows and padded_rows(draws) draws.
  // A device keeps the scratch memory that its largest step needed.
  static constexpr int kUnrecorded = -1;
  virtual StepId run(const BoundStep& step, int program, const std::function<void()>& operators) = 0;
  // Waits for one of the last kMaxQueuedSteps steps, while later work goes on. Its draws last as long as it is one.
  virtual std::span<const Drawn> wait_for(StepId step) = 0;
  // Waits for all work, and gives the last step's draws. It throws if the device is lost.
  virtual std::span<const Drawn> wait() = 0;
  // Counts the CUDA graphs recorded so far. A step that recorded one was slower than its kind will be.
  [[nodiscard]] virtual int graphs() const = 0;

  virtual void apply(const Embed& op) = 0;
  virtual void apply(const MtpInput& op) = 0;
  virtual void apply(const Project& op) = 0;
  virtual void apply(const ProjectGated& op) = 0;
  virtual void apply(const ProjectResidual& op) = 0;
  virtual void apply(const Attention& op) = 0;
  virtual void apply(const DeltaRule& op) = 0;
  virtual void apply(const Experts& op) = 0;
  virtual void apply(const LmHead& op) = 0;
  virtual void apply(const Sample& op) = 0;
  // The operators of ops/drafting.h. Null if the device has none.
  virtual Drafting* drafting() { return nullptr; }

  // The operators of ops/streams.h. Null if the device has none.
  virtual Streams* streams() { return nullptr; }

  // The operators of ops/vision.h. Null if the device has none.
  virtual Vision* vision() { return nullptr; }

  // Between steps.
  virtual void keep(const KeepPaths& op) = 0;
};

// Gives the bucket of rows that a CUDA graph is recorded for.
constexpr int padded_rows(int rows) {
  if (rows > kMaxStepRows) return rows;
  if (rows > kUsualStepRows) return (rows + 63) / 64 * 64;
  if (rows > 16) return rows > 32 ? (rows + 31) / 32 * 32 : 32;
  int padded = rows > 0 ? 1 : 0;
  while (padded < rows) padded *= 2;
  return padded;
}

}  // namespace outrider::ops
