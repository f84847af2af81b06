#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "ops/device.h"

namespace outrider {

// Ordinary host memory, not zeroed. The system commits it when it is first written. Throws std::bad_alloc.
ops::Buffer allocate_pageable(std::size_t bytes);

// A bounded number of blocks of host memory, each the size of a KV cache page. It grows as they are needed.
class HostPool {
 public:
  // It returns to the pool with its last owner, which must be on the engine's thread.
  using Block = std::shared_ptr<std::byte>;

  HostPool(ops::Device& device, std::size_t bytes, std::size_t block_bytes)
      : device_(device), block_bytes_(block_bytes), capacity_(bytes / block_bytes) {}

  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] std::size_t free() const { return capacity_ - allocated_ + free_.size(); }
  // Gives all of them or none. If the system refuses memory, the pool keeps the size that it has.
  std::vector<Block> take(std::size_t count);

 private:
  ops::Device& device_;
  std::size_t block_bytes_;
  std::size_t capacity_;
  std::size_t allocated_ = 0;
  std::vector<ops::Buffer> slabs_;
  std::vector<std::byte*> free_;  // the latest freed goes out first, so that untouched memory stays untouched
};

}  // namespace outrider
