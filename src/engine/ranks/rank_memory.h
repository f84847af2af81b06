// One rank's memory, found by the addresses that the engine uses for all ranks; see engine/memory/mirror.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/memory/mirror.h"
#include "ops/device.h"

namespace outrider::ranks {

using Address = std::uintptr_t;

// By SharedPart, how many bytes at the end of each part this rank has no use for.
using Gaps = std::array<std::size_t, 3>;

class Allocation {
 public:
  // From an offset on, so many bytes are either all here or all left out.
  struct Stretch {
    std::byte* data = nullptr;
    std::size_t bytes = 0;
    bool present = true;
  };

  Allocation(ops::Device& device, MemoryKind kind, Address start, std::size_t bytes, std::vector<Elements> runs,
             const Gaps& gaps);

  [[nodiscard]] MemoryKind kind() const { return kind_; }
  // The address just past its end counts too, since an empty part may begin there.
  [[nodiscard]] bool holds(Address address) const { return address - start_ <= bytes_; }
  [[nodiscard]] Stretch at(Address address) const;

 private:
  [[nodiscard]] std::size_t gap(const Elements& run) const { return gaps_.at(static_cast<std::size_t>(run.part)); }

  MemoryKind kind_;
  Address start_;
  std::size_t bytes_;
  std::vector<Elements> runs_;
  Gaps gaps_;
  ops::Buffer buffer_{nullptr, nullptr};
};

// Any thread may call it.
class RankMemory {
 public:
  using Shared = std::shared_ptr<const Allocation>;
  using Visit = std::function<void(std::size_t offset, std::byte* data, std::size_t bytes)>;

  void add(Address start, Shared allocation);
  // The memory lasts while a copy under way holds it.
  Shared remove(Address start);
  // Null if there is none.
  [[nodiscard]] Shared find(Address address) const;

  // Visits the parts of a range that this rank has.
  void for_each(Address start, std::size_t bytes, const Visit& visit) const;
  // Gives the parts of a copy that this rank has at both ends.
  [[nodiscard]] std::vector<Copier::Copy> copies(Address to, Address from, std::size_t bytes) const;

 private:
  mutable std::mutex mutex_;
  std::map<Address, Shared, std::greater<>> allocations_;
};

}  // namespace outrider::ranks
