#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "engine/memory/copier.h"
#include "engine/memory/page_pool.h"
#include "engine/memory/prefix_cache.h"

namespace outrider {

// Brings prefixes back to the device, from host memory or the disk. A fetch belongs to no request: it ends by storing
// the prefix in the cache, where the requests that waited for it find it.
class Fetches {
 public:
  // A block to fill: a page of the prefix, or a part of its snapshot.
  struct Target {
    bool snapshot;
    std::size_t index;
    std::byte* to;
    std::size_t bytes;
  };
  // Starts to fill them, and reports to `done`.
  using Source = std::function<void(const std::vector<Target>& targets, Copier::Done done)>;

  Fetches(PagePool& pool, PrefixCache& prefixes, Copier& copier) : pool_(pool), prefixes_(prefixes), copier_(copier) {}

  // Whether a fetch under way brings the first part that the device lacks. `pages` are from pages_on_device().
  [[nodiscard]] bool brings(const Prefix& prefix, const std::vector<std::int32_t>& pages) const;
  // The pool must have free pages for those that are missing. Nothing starts if no room can be had now.
  void start(const Prefix& prefix, std::vector<std::int32_t> pages, bool needs_room, bool fork, const Source& source);
  [[nodiscard]] Source from_host(const PrefixCache::SharedEntry& entry);

 private:
  PagePool& pool_;
  PrefixCache& prefixes_;
  Copier& copier_;
  std::list<OwnedPrefix> under_way_;
};

}  // namespace outrider
