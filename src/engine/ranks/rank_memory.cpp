#include "engine/ranks/rank_memory.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace outrider::ranks {

Allocation::Allocation(ops::Device& device, MemoryKind kind, Address start, std::size_t bytes,
                       std::vector<Elements> runs, const Gaps& gaps)
    : kind_(kind), start_(start), bytes_(bytes), runs_(std::move(runs)), gaps_(gaps) {
  for (const Elements& run : runs_) bytes -= run.count * gap(run);
  buffer_ = allocate_on(device, kind, std::max<std::size_t>(bytes, 1));
}

Allocation::Stretch Allocation::at(Address address) const {
  std::size_t offset = address - start_;
  const std::size_t rest = bytes_ - offset;
  std::byte* data = buffer_.get();
  for (const Elements& run : runs_) {
    const std::size_t kept = run.bytes - gap(run);
    if (offset >= run.count * run.bytes) {
      offset -= run.count * run.bytes;
      data += run.count * kept;
      continue;
    }
    data += offset / run.bytes * kept;
    offset %= run.bytes;
    const std::size_t gap_start = run.part_end - gap(run);
    if (gap(run) == 0 || offset >= run.part_end) return {data + offset - gap(run), run.bytes - offset};
    if (offset < gap_start) return {data + offset, gap_start - offset};
    return {data + gap_start, run.part_end - offset, false};
  }
  return {data + offset, rest};
}

void RankMemory::add(Address start, Shared allocation) {
  const std::scoped_lock lock(mutex_);
  allocations_.emplace(start, std::move(allocation));
}

RankMemory::Shared RankMemory::remove(Address start) {
  const std::scoped_lock lock(mutex_);
  const auto removed = allocations_.extract(start);
  return removed ? removed.mapped() : nullptr;
}

RankMemory::Shared RankMemory::find(Address address) const {
  const std::scoped_lock lock(mutex_);
  const auto below = allocations_.lower_bound(address);
  return below != allocations_.end() && below->second->holds(address) ? below->second : nullptr;
}

void RankMemory::for_each(Address start, std::size_t bytes, const Visit& visit) const {
  if (bytes == 0) return;
  const Shared allocation = find(start);
  if (!allocation || !allocation->holds(start + bytes)) throw std::logic_error("a rank lacks the memory to be used");
  for (std::size_t offset = 0; offset < bytes;) {
    const Allocation::Stretch stretch = allocation->at(start + offset);
    const std::size_t count = std::min(stretch.bytes, bytes - offset);
    if (stretch.present) visit(offset, stretch.data, count);
    offset += count;
  }
}

std::vector<Copier::Copy> RankMemory::copies(Address to, Address from, std::size_t bytes) const {
  std::vector<Copier::Copy> copies;
  for_each(to, bytes, [&](std::size_t offset, std::byte* target, std::size_t count) {
    for_each(from + offset, count, [&](std::size_t within, const std::byte* source, std::size_t common) {
      copies.push_back({target + within, source, common});
    });
  });
  return copies;
}

}  // namespace outrider::ranks
