// Finds and stores the prefix cache's entries.
#include "engine/memory/prefix_cache.h"

#include <algorithm>
#include <utility>

#include "engine/memory/mirror.h"
#include "engine/memory/request_memory.h"

namespace outrider {
namespace {

int room_count(const PrefixCache::Limits& limits) {
  if (limits.on_device > 0) return limits.on_device;
  return limits.snapshot_bytes > 0 ? std::min(limits.on_host, PrefixCache::kHostRooms) : limits.on_host;
}

std::size_t bytes_beside_rooms(const PrefixCache::Limits& limits) {
  const std::size_t rooms = limits.on_device > 0 ? 0 : room_count(limits) * limits.snapshot_bytes;
  return limits.host_bytes - std::min(rooms, limits.host_bytes);
}

ops::Buffer allocate_rooms(ops::Device& device, const PrefixCache::Limits& limits) {
  const std::size_t bytes = room_count(limits) * aligned(limits.snapshot_bytes);
  if (bytes == 0) return {nullptr, nullptr};
  const Elements rooms{static_cast<std::size_t>(room_count(limits)), aligned(limits.snapshot_bytes),
                       SharedPart::Recurrent, limits.snapshot_bytes};
  return allocate_on(device, limits.on_device > 0 ? MemoryKind::Device : MemoryKind::Pinned, bytes, {rooms});
}

}  // namespace

PrefixCache::PrefixCache(ops::Device& device, ops::HandleTable& handles, PagePool& pool, Copier& copier,
                         const Limits& limits)
    : device_(device),
      handles_(handles),
      pool_(pool),
      copier_(copier),
      limits_(limits),
      room_count_(room_count(limits)),
      host_snapshots_(limits.on_device + limits.on_host - room_count_),
      rooms_(allocate_rooms(device, limits)),
      host_(device, bytes_beside_rooms(limits), pool.page_bytes()),
      pages_(pool) {}

PrefixCache::Match PrefixCache::find(const Prefix& prefix, bool on_device) const {
  Match best;
  for (const SharedEntry& entry : entries_) {
    const int shared = prefix.shared_with(entry->prefix());
    const int length = whole_pages(shared);
    best.shared = std::max(best.shared, shared);
    if (length <= best.length || (needs_snapshots() && shared < entry->prefix().size())) continue;
    const auto pages = std::span(entry->pages).first(pages_for(length));
    if (on_device && std::ranges::count(pages, kNoPage, &CachedPage::on_device) > 0) continue;
    best.entry = entry;
    best.length = length;
  }
  return best;
}

// Its pages are those of every entry, as far as they agree with the prefix.
PrefixCache::Match PrefixCache::longest_shared(const Prefix& prefix) const {
  Match best;
  for (const SharedEntry& entry : entries_) {
    const int shared = prefix.shared_with(entry->prefix());
    if (shared > best.shared) best = {entry, whole_pages(shared), shared};
  }
  return best;
}

std::vector<std::int32_t> PrefixCache::pages_on_device(const Prefix& prefix) const {
  std::vector<std::int32_t> pages(prefix.size() / ops::kPageTokens, kNoPage);
  const Match match = longest_shared(prefix);
  for (int i = 0; i < pages_for(match.length); ++i) pages[i] = match.entry->pages[i]->on_device;
  return pages;
}

void PrefixCache::touch(const Match& match) {
  const auto place = std::ranges::find(entries_, match.entry);
  if (place == entries_.end()) return;
  match.entry->passed = match.entry->saved = false;
  entries_.splice(entries_.end(), entries_, place);
  pages_.touch(std::span(match.entry->pages).first(pages_for(match.length)));
}

// If the prefix is cached, this counts as a use of it.
PrefixCache::SharedEntry PrefixCache::touch(const Prefix& prefix, bool fork) {
  const auto same = std::ranges::find_if(entries_, [&](const SharedEntry& entry) {
    return entry->prefix().size() == prefix.size() && prefix.shared_with(entry->prefix()) == prefix.size();
  });
  if (same == entries_.end()) return nullptr;
  (*same)->fork = (*same)->fork || fork;
  entries_.splice(entries_.end(), entries_, same);
  return *same;
}

void PrefixCache::restore(const Entry& entry, std::byte* snapshot) {
  if (!needs_snapshots()) return;
  if (entry.room) return device_.copy(snapshot, address(entry.room), snapshot_bytes());
  const std::size_t block = pool_.page_bytes();
  for (std::size_t at = 0; at < snapshot_bytes(); at += block) {
    device_.upload(snapshot + at, {entry.on_host[at / block].get(), std::min(block, snapshot_bytes() - at)});
  }
}

// A conversation keeps the snapshot before its newest too, for a turn that is edited or tried again.
void PrefixCache::mark_passed(const Prefix& prefix) {
  Entry* nearest = nullptr;
  for (const SharedEntry& entry : entries_) {
    const int size = entry->prefix().size();
    if (size >= prefix.size() || prefix.shared_with(entry->prefix()) < size) continue;
    entry->passed = !entry->fork;
    if (nearest == nullptr || size > nearest->prefix().size()) nearest = entry.get();
  }
  if (nearest != nullptr) nearest->passed = false;
}

std::optional<ops::Handle> PrefixCache::reserve(const Prefix& prefix, bool fork) {
  // An entry that has left the device is stored again, so that the requests which wait for this one can start from it.
  const SharedEntry same = touch(prefix, fork);
  if (same && same->room && std::ranges::count(same->pages, kNoPage, &CachedPage::on_device) == 0) return std::nullopt;
  mark_passed(prefix);
  Room room = take_room();
  if (!room) return std::nullopt;
  return *reserved_.emplace_back(std::move(room));
}

PrefixCache::Room PrefixCache::take_reserved(ops::Handle room) {
  const auto place = std::ranges::find(reserved_, room.array, [](const Room& other) { return other->array; });
  Room taken = std::move(*place);
  reserved_.erase(place);
  return taken;
}

void PrefixCache::release(ops::Handle room) { take_reserved(room); }

void PrefixCache::store(const Prefix& prefix, std::span<const std::int32_t> pages, ops::Handle room, bool fork) {
  insert(prefix, pages, take_reserved(room), fork);
}

void PrefixCache::insert(const Prefix& prefix, std::span<const std::int32_t> pages, Room room, bool fork) {
  const Match known = longest_shared(prefix);
  std::vector<SharedPage> cached;
  if (known.entry) cached.assign(known.entry->pages.begin(), known.entry->pages.begin() + pages_for(known.length));
  while (room && std::ssize(cached) < pages_for(prefix.size())) cached.push_back(pages_.make(cached.size()));

  // A second copy makes the next eviction free, but is not worth another entry's place.
  const bool keep_copies = 2 * host_.free() >= host_.capacity();
  for (const SharedPage& page : cached) {
    if (page->on_device == kNoPage && !keep_copies) page->on_host.reset();
    // Where the request computed a page again, its own is in use anyway, and the cache's can go.
    if (page->on_device == kNoPage || !(page->copying || pool_.held_by_a_request(page->on_device))) {
      pages_.bind(*page, pages[page->index]);
    }
  }
  pages_.touch(cached);
  if (!room) return;

  // Two prompts of one step may have asked for the same prefix.
  if (const SharedEntry same = touch(prefix, fork)) {
    if (!same->room) same->room = std::move(room);
    return;
  }
  mark_passed(prefix);
  entries_.push_back(std::make_shared<Entry>(
      Entry{.owned = OwnedPrefix(prefix), .pages = std::move(cached), .room = std::move(room), .fork = fork}));
}

}  // namespace outrider
