// What the engine's memory tells a device that stands for several ranks. Such a device gives addresses that only it can
// use. A page, a recurrent state or a set of pending rows is as large there as on the rank that has most of it, so
// allocations say where those lie, and every rank leaves out the ends that it does not need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "engine/memory/copier.h"
#include "engine/memory/host_pool.h"
#include "ops/device.h"

namespace outrider {

enum class MemoryKind : std::uint8_t { Device, Pinned, Pageable };
enum class SharedPart : std::uint8_t { Page, Recurrent, Pending };

// `count` elements, in each of which one part ends at `part_end`.
struct Elements {
  std::size_t count = 0;
  std::size_t bytes = 0;
  SharedPart part = SharedPart::Page;
  std::size_t part_end = bytes;
};

class Mirror {
 public:
  Mirror() = default;
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  virtual ~Mirror() = default;

  // Null for an ordinary device.
  static Mirror* of(ops::Device& device) { return dynamic_cast<Mirror*>(&device); }

  // The runs lie one after another from the start. Any thread may free pageable memory.
  virtual ops::Buffer allocate_on_ranks(MemoryKind kind, std::size_t bytes, const std::vector<Elements>& runs) = 0;
  // Every rank makes these copies, within its own memory. Any thread may call the result, which waits for them all
  // and throws if one failed.
  virtual std::function<void()> start_copies(Copier::Urgency urgency, Copier::Direction direction,
                                             std::span<const Copier::Copy> copies) = 0;
};

// Allocates on any device. Pageable memory is for Copier::submit() and as the source of Device::upload().
inline ops::Buffer allocate_on(ops::Device& device, MemoryKind kind, std::size_t bytes,
                               const std::vector<Elements>& runs = {}) {
  if (Mirror* mirror = Mirror::of(device)) return mirror->allocate_on_ranks(kind, bytes, runs);
  if (kind == MemoryKind::Pageable) return allocate_pageable(bytes);
  return kind == MemoryKind::Pinned ? device.allocate_host(bytes) : device.allocate(bytes);
}

}  // namespace outrider
