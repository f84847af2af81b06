#include "engine/memory/page_pool.h"

#include <numeric>
#include <ranges>

#include "engine/memory/mirror.h"

namespace outrider {

PagePool::PagePool(ops::Device& device, int pages, std::size_t page_bytes)
    : memory_(
          allocate_on(device, MemoryKind::Device, pages * page_bytes, {{static_cast<std::size_t>(pages), page_bytes}})),
      page_bytes_(page_bytes),
      holders_(pages),
      free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

std::int32_t PagePool::take() {
  const std::int32_t page = free_.back();
  free_.pop_back();
  hold({&page, 1}, Holder::Request);
  return page;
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
  for (const std::int32_t page : std::views::reverse(pages)) {
    Holders& holders = holders_[page];
    if (holder == Holder::Prefix) {
      --holders.prefixes;
    } else if (--holders.requests == 0) {
      --in_requests_;
    }
    if (holders.requests == 0 && holders.prefixes == 0) free_.push_back(page);
  }
}

}  // namespace outrider
