#include "engine/memory/cached_pages.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace outrider {

SharedPage CachedPages::make(std::size_t index) {
  SharedPage page(new CachedPage, [this](CachedPage* unused) {
    unbind(*unused);
    delete unused;
  });
  page->index = index;
  return page;
}

void CachedPages::bind(CachedPage& page, std::int32_t on_device) {
  pool_.hold({&on_device, 1}, PagePool::Holder::Prefix);
  unbind(page);
  page.on_device = on_device;
  page.place = order_.insert(order_.end(), &page);
}

void CachedPages::unbind(CachedPage& page) {
  if (page.on_device == kNoPage) return;
  pool_.release({&page.on_device, 1}, PagePool::Holder::Prefix);
  order_.erase(page.place);
  page.on_device = kNoPage;
}

void CachedPages::touch(std::span<const SharedPage> pages) {
  for (const SharedPage& page : std::views::reverse(pages)) {
    if (page->on_device != kNoPage) order_.splice(order_.end(), order_, page->place);
  }
}

void CachedPages::renumber(const std::map<std::int32_t, std::int32_t>& moved) {
  for (CachedPage* page : order_) {
    if (const auto found = moved.find(page->on_device); found != moved.end()) page->on_device = found->second;
  }
}

// A page that a request holds is in use now, so it goes to the back and the next search does not meet it.
std::vector<SharedPage> CachedPages::oldest(int count) {
  std::vector<SharedPage> pages;
  count = std::min(count, pool_.available() - pool_.free());
  auto next = order_.begin();
  for (std::size_t left = order_.size(); left > 0 && std::ssize(pages) < count; --left) {
    const auto place = next++;
    if (pool_.held_by_a_request((*place)->on_device)) {
      order_.splice(order_.end(), order_, place);
    } else {
      pages.push_back((*place)->shared_from_this());
    }
  }
  return pages;
}

}  // namespace outrider
