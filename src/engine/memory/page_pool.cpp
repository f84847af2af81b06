#include "engine/memory/page_pool.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "engine/memory/mirror.h"

namespace outrider {

PagePool::PagePool(ops::Device& device, int pages, std::size_t page_bytes, ops::PageSpace* space)
    : space_(space),
      memory_(space != nullptr ? ops::Buffer(nullptr, nullptr)
                               : allocate_on(device, MemoryKind::Device, pages * page_bytes,
                                             {{static_cast<std::size_t>(pages), page_bytes}})),
      start_(space != nullptr ? space->start() : memory_.get()),
      page_bytes_(page_bytes),
      holders_(pages),
      free_(pages) {
  std::iota(free_.begin(), free_.end(), 0);
}

std::int32_t PagePool::pop_free() {
  std::ranges::pop_heap(free_, std::greater());
  const std::int32_t page = free_.back();
  free_.pop_back();
  return page;
}

void PagePool::push_free(std::int32_t page) {
  free_.push_back(page);
  std::ranges::push_heap(free_, std::greater());
}

std::int32_t PagePool::take() {
  if (space_ != nullptr) space_->give_way((free_.front() + 1) * page_bytes_);
  const std::int32_t page = pop_free();
  hold({&page, 1}, Holder::Request);
  return page;
}

std::optional<int> PagePool::size_after_lending() const {
  const std::optional<std::size_t> room = space_ != nullptr ? space_->room_after_taking_back() : std::nullopt;
  if (!room) return std::nullopt;
  return static_cast<int>(std::min(*room / page_bytes_, holders_.size()));
}

std::map<std::int32_t, std::int32_t> PagePool::vacate(int limit) {
  std::map<std::int32_t, std::int32_t> moved;
  for (std::int32_t page = limit; page < size(); ++page) {
    if (holders_[page].requests == 0 && holders_[page].prefixes == 0) continue;
    const std::int32_t to = moved[page] = pop_free();
    std::swap(holders_[page], holders_[to]);
    push_free(page);
  }
  return moved;
}

void PagePool::hold(std::span<const std::int32_t> pages, Holder holder) {
  for (const std::int32_t page : pages) {
    if (holder == Holder::Prefix) {
      ++holders_[page].prefixes;
    } else if (holders_[page].requests++ == 0) {
      ++in_requests_;
    }
  }
}

void PagePool::release(std::span<const std::int32_t> pages, Holder holder) {
  for (const std::int32_t page : pages) {
    Holders& holders = holders_[page];
    if (holder == Holder::Prefix) {
      --holders.prefixes;
    } else if (--holders.requests == 0) {
      --in_requests_;
    }
    if (holders.requests == 0 && holders.prefixes == 0) push_free(page);
  }
}

}  // namespace outrider
