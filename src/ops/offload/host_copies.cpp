#include "ops/offload/host_copies.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <string>
#include <system_error>

#include "formats/load_threads.h"
#include "formats/mapped_file.h"
#include "ops/offload/expert_slots.h"

namespace outrider::ops {
namespace {

std::size_t copy_bytes(const FeedForward& routed, int for_good) {
  const LayerExperts layer(routed);
  return std::max(layer.count - for_good, 0) * layer.expert_bytes();
}

std::size_t copy_bytes(std::span<const OffloadedLayer> layers, int for_good) {
  std::size_t bytes = 0;
  for (const OffloadedLayer& layer : layers) bytes += copy_bytes(layer.routed, for_good);
  return bytes;
}

std::size_t matrix_bytes(const Matrix& stack, ExpertLayout layout) {
  return stack.rows / kTileRows * tile_stride(stack, layout);
}

// With no file, the memory is the process's own.
std::shared_ptr<std::byte[]> map_memory(std::size_t bytes, int file = -1) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (memory == MAP_FAILED) throw OutOfMemory(fmt::format("no {} MiB of host memory for experts", bytes >> 20));
  if (file < 0) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* owned) { munmap(owned, bytes); }};
}

// The file has no name, so it ends with the process. Its space is taken now, since a full disk would later be a signal.
std::shared_ptr<std::byte[]> map_temporary_file(const std::filesystem::path& folder, std::size_t bytes) {
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  std::string name = folder / "experts-XXXXXX";
  int file = mkostemp(name.data(), O_CLOEXEC);
  int error = errno;
  if (file >= 0) {
    const std::unique_ptr<const int, void (*)(const int*)> closer(&file, [](const int* open) { close(*open); });
    unlink(name.c_str());
    error = posix_fallocate(file, 0, static_cast<off_t>(bytes));
    if (error == 0) return map_memory(bytes, file);
  }
  throw OutOfMemory(fmt::format("the experts do not fit in host memory, and {} cannot take {} MiB of them: {}",
                                folder.string(), bytes >> 20, std::generic_category().message(error)));
}

}  // namespace

HostCopies::HostCopies(std::span<const OffloadedLayer> layers, int least_kept, const ExpertBudget& budget,
                       const std::function<Buffer(std::size_t)>& pin) {
  // If the GPU never gives up an expert, copies are of no use.
  const std::size_t ample = copy_bytes(layers, least_kept) > 0 ? std::min(budget.ample_host, budget.most_host) : 0;
  while (for_good_ < least_kept && copy_bytes(layers, for_good_) > ample) ++for_good_;
  const std::size_t bytes = copy_bytes(layers, for_good_);
  const bool fits = bytes <= budget.most_host;
  const auto is_mapped = [](const OffloadedLayer& layer) { return std::ranges::count(layer.mapped, nullptr) == 0; };
  if (!fits && std::ranges::all_of(layers, is_mapped)) {
    map_files(layers);
    return;
  }
  (fits ? summary_.copied : summary_.mapped) = bytes;
  summary_.spilled = !fits;
  std::byte* in_file = fits ? nullptr : memory_.emplace_back(map_temporary_file(budget.spill_folder, bytes)).get();
  for (const OffloadedLayer& layer : layers) {
    const std::size_t own = copy_bytes(layer.routed, for_good_);
    summary_.for_good += std::min(for_good_, layer.routed.gate.count);
    if (!fits) {
      add_layer(layer.routed, in_file);
      in_file += own;
      continue;
    }
    std::shared_ptr<std::byte[]> memory;
    if (all_pinned() && summary_.pinned + own <= budget.most_pinned) {
      try {
        if (own > 0) memory = pin(own);
        ++pinned_layers_;
        summary_.pinned += own;
      } catch (const CannotPin&) {
        memory = nullptr;
      }
    }
    if (!memory && own > 0) memory = map_memory(own);
    add_layer(layer.routed, memory_.emplace_back(memory).get());
  }
}

// An expert that stays on the GPU is not read again, and so leaves the system's cache. None needs to stay for good.
void HostCopies::map_files(std::span<const OffloadedLayer> layers) {
  for_good_ = 0;
  layout_ = ExpertLayout::File;
  for (const OffloadedLayer& layer : layers) {
    FeedForward& routed = stacks_.emplace_back(layer.routed);
    for (int matrix = 0; Matrix* stack : {&routed.gate, &routed.up, &routed.down}) {
      stack->data = const_cast<std::byte*>(layer.mapped[matrix++]);
      summary_.mapped += stack->count * matrix_bytes(*stack, layout_);
    }
  }
}

// Loading leaves just the wrong experts in the file cache, and the first replies would wait for the disk at every miss.
void HostCopies::read_missing(int kept, std::size_t most) const {
  if (layout_ != ExpertLayout::File) return;
  std::vector<std::span<const std::byte>> missing;
  for (const FeedForward& routed : stacks_) {
    for (const Matrix& stack : stacks_of(routed)) {
      const std::size_t size = matrix_bytes(stack, layout_);
      const std::size_t bytes = std::min(std::max(stack.count - kept, 0) * size, most);
      if (bytes > 0) missing.emplace_back(stack.data + kept * size, bytes);
      most -= bytes;
    }
  }
  on_load_threads(missing.size(), [&](std::size_t i) { read_ahead(missing[i]); });
}

// It is empty for a copy in memory.
std::span<const std::byte> HostCopies::mapped(std::size_t layer, int matrix, int expert) const {
  if (summary_.mapped == 0 || expert < for_good_) return {};
  return {address(layer, matrix, expert), matrix_bytes(stacks_of(stacks_[layer])[matrix], layout_)};
}

void HostCopies::read(std::size_t layer, int expert) const {
  for (int matrix = 0; matrix < kExpertMatrices; ++matrix) read_ahead(mapped(layer, matrix, expert));
}

void HostCopies::let_go(std::size_t layer, int matrix, int expert) const {
  advise_within(mapped(layer, matrix, expert), MADV_COLD);
}

// Each stack begins where its first experts would be, so that an expert's number still gives its address.
void HostCopies::add_layer(FeedForward routed, std::byte* memory) {
  auto next = std::bit_cast<std::uintptr_t>(memory);
  for (Matrix* stack : {&routed.gate, &routed.up, &routed.down}) {
    const std::size_t size = matrix_bytes(*stack, layout_);
    stack->data = std::bit_cast<std::byte*>(next - for_good_ * size);
    next += std::max(stack->count - for_good_, 0) * size;
  }
  stacks_.push_back(routed);
}

std::byte* HostCopies::address(std::size_t layer, int matrix, int expert) const {
  const Matrix stack = stacks_of(stacks_[layer])[matrix];
  return stack.data + expert * matrix_bytes(stack, layout_);
}

}  // namespace outrider::ops
