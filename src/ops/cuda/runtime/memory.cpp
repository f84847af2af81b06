#include "ops/cuda/runtime/memory.h"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>

#include "formats/load_threads.h"
#include "ops/cpu/machine.h"
#include "ops/cuda/runtime/handles.h"
#include "ops/cuda/runtime/nvml.h"

namespace outrider::ops::cuda {
namespace {

constexpr std::size_t kPage = 4 << 10;
constexpr std::size_t kHugePage = 2 << 20;
// The device's own mailboxes and the driver's graphs need pinned memory later, so a large allocation must leave some.
constexpr std::size_t kSparePinnedBytes = 16 << 20;

// Counts the large pinned allocations. The mailboxes of allocate_pinned() are not among them.
class Ledger {
 public:
  MemoryRules rules() {
    const std::scoped_lock lock(mutex_);
    return rules_;
  }
  void set(const MemoryRules& rules) {
    const std::scoped_lock lock(mutex_);
    rules_ = rules;
  }
  std::size_t total() {
    const std::scoped_lock lock(mutex_);
    return total_;
  }
  void add(std::byte* memory, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    total_ += sizes_[memory] = bytes;
  }
  void remove(std::byte* memory) {
    const std::scoped_lock lock(mutex_);
    total_ -= sizes_.extract(memory).mapped();
  }

 private:
  std::mutex mutex_;
  MemoryRules rules_;
  std::map<std::byte*, std::size_t> sizes_;
  std::size_t total_ = 0;
};

// It is never destroyed, since a library's user may keep a model in a static variable.
Ledger& ledger() {
  static auto* const kLedger = new Ledger;
  return *kLedger;
}

bool is_within_limit(std::size_t bytes) {
  const std::optional<std::size_t> limit = ledger().rules().pinned_limit;
  return !limit || ledger().total() + bytes <= *limit;
}

// Drivers name a refusal to pin differently. A lost card shows again at the next call.
bool was_pinned(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

// Both of these give null if the memory cannot be pinned.
Buffer pin_by_driver(std::size_t bytes) {
  void* memory = nullptr;
  if (!was_pinned(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable)))
    return {nullptr, nullptr};
  ledger().add(static_cast<std::byte*>(memory), bytes);
  return {static_cast<std::byte*>(memory), [](std::byte* owned) {
            ledger().remove(owned);
            cudaFreeHost(owned);
          }};
}

// This is quicker than the driver, which clears and locks small pages on one thread.
Buffer pin_huge_pages(std::size_t bytes) {
  bytes = (bytes / kHugePage + 1) * kHugePage;
  Buffer buffer(static_cast<std::byte*>(std::aligned_alloc(kHugePage, bytes)),
                [](std::byte* owned) { std::free(owned); });
  if (!buffer) return buffer;
  madvise(buffer.get(), bytes, MADV_HUGEPAGE);
  on_load_threads(bytes / kHugePage, [&](std::size_t huge_page) {
    for (std::size_t at = 0; at < kHugePage; at += kPage) buffer[huge_page * kHugePage + at] = {};
  });
  if (!was_pinned(cudaHostRegister(buffer.get(), bytes, cudaHostRegisterMapped | cudaHostRegisterPortable))) {
    return {nullptr, nullptr};
  }
  ledger().add(buffer.get(), bytes);
  buffer.get_deleter() = [](std::byte* owned) {
    ledger().remove(owned);
    cudaHostUnregister(owned);
    std::free(owned);
  };
  return buffer;
}

}  // namespace

void set_memory_rules(const MemoryRules& rules) { ledger().set(rules); }

MemoryInfo card_memory() {
  if (ledger().rules().integrated) return cpu::memory_for_integrated_gpu();
  MemoryInfo info;
  check(cudaMemGetInfo(&info.free, &info.total));
  if (!ledger().rules().pages_silently) return info;
  // Under WSL2, CUDA also counts as free what Windows could move out of the way.
  int index = 0;
  check(cudaGetDevice(&index));
  info.free = std::min(info.free, nvml::free_bytes(index).value_or(info.free));
  return info;
}

Buffer allocate_zeroed(std::size_t bytes) {
  if (ledger().rules().pages_silently && bytes > card_memory().free) check(cudaErrorMemoryAllocation);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  Buffer buffer(static_cast<std::byte*>(memory), [](std::byte* owned) { cudaFree(owned); });
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
  return buffer;
}

Buffer allocate_mapped(std::size_t bytes) {
  if (is_within_limit(bytes)) {
    const bool in_place = ledger().rules().registers_in_place;
    Buffer buffer = in_place ? pin_huge_pages(bytes) : pin_by_driver(bytes + 1);
    if (buffer && (in_place || pin_by_driver(kSparePinnedBytes))) return buffer;
  }
  throw CannotPin(fmt::format("cannot pin {} MiB of host memory beside the {} MiB that are pinned", bytes >> 20,
                              ledger().total() >> 20));
}

Buffer allocate_for_copies(std::size_t bytes) {
  if (is_within_limit(bytes)) {
    if (Buffer buffer = pin_by_driver(bytes)) return buffer;
  }
  Buffer buffer(static_cast<std::byte*>(std::malloc(bytes)), [](std::byte* owned) { std::free(owned); });
  if (!buffer) throw std::bad_alloc();
  return buffer;
}

}  // namespace outrider::ops::cuda
