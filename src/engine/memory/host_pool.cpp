#include "engine/memory/host_pool.h"

#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "engine/memory/mirror.h"

namespace outrider {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kSlabBytes = std::size_t{256} << 20;

}  // namespace

ops::Buffer allocate_pageable(std::size_t bytes) {
  bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  ops::Buffer buffer(static_cast<std::byte*>(std::aligned_alloc(kHugePage, bytes)),
                     [](std::byte* owned) { std::free(owned); });
  if (!buffer) throw std::bad_alloc();
  madvise(buffer.get(), bytes, MADV_HUGEPAGE);
  return buffer;
}

std::vector<HostPool::Block> HostPool::take(std::size_t count) {
  while (free_.size() < count && count <= free()) {
    const std::size_t more = std::min(capacity_ - allocated_, 1 + kSlabBytes / block_bytes_);
    try {
      std::byte* slab = slabs_.emplace_back(allocate_on(device_, MemoryKind::Pageable, more * block_bytes_)).get();
      for (std::size_t i = more; i-- > 0;) free_.push_back(slab + i * block_bytes_);
      allocated_ += more;
    } catch (const std::bad_alloc&) {
      capacity_ = allocated_;
      spdlog::warn("the prefix cache stays at {} MiB of host memory: there is no more", capacity_ * block_bytes_ >> 20);
    }
  }
  std::vector<Block> blocks;
  if (count > free_.size()) return blocks;
  for (; blocks.size() < count; free_.pop_back()) {
    blocks.emplace_back(free_.back(), [this](std::byte* block) { free_.push_back(block); });
  }
  return blocks;
}

}  // namespace outrider
