#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/memory/host_pool.h"
#include "engine/memory/page_pool.h"

namespace outrider {

inline constexpr std::int32_t kNoPage = -1;

// One page of a cached prefix, which every entry that begins with the same tokens shares. It is in the device's pool,
// in host memory, or in both.
struct CachedPage : std::enable_shared_from_this<CachedPage> {
  std::size_t index = 0;             // among the pages of its prefixes
  std::int32_t on_device = kNoPage;  // only CachedPages changes it
  HostPool::Block on_host;
  bool copying = false;  // to the host
  std::list<CachedPage*>::iterator place;
};

using SharedPage = std::shared_ptr<CachedPage>;

// The cached pages that are on the device, in the order in which they will leave it. It must outlive them all.
class CachedPages {
 public:
  explicit CachedPages(PagePool& pool) : pool_(pool) {}

  SharedPage make(std::size_t index);
  void bind(CachedPage& page, std::int32_t on_device);
  void unbind(CachedPage& page);
  // Counts as a use of a prefix. Its first pages are the likeliest to be shared, so they will leave last.
  void touch(std::span<const SharedPage> pages);
  // Gives up to `count` of the least recently used pages that no request holds.
  std::vector<SharedPage> oldest(int count);
  // Follows PagePool::vacate().
  void renumber(const std::map<std::int32_t, std::int32_t>& moved);

 private:
  PagePool& pool_;
  std::list<CachedPage*> order_;
};

}  // namespace outrider
