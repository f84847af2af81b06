// Makes room in the prefix cache: copies the least recently used snapshots and pages to the host, and drops the oldest.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "engine/memory/prefix_cache.h"
#include "engine/memory/request_memory.h"

namespace outrider {
namespace {

// So many can be given up at once, if that is at most half the rooms or an eighth of the pages.
constexpr int kReadyRooms = 16;
constexpr int kReadyPages = 256;
// With so many snapshots on their way to the host, losing an old one is better than holding up prompts.
constexpr int kLongestBacklog = 8;
constexpr std::size_t kPagesInAJob = 16;
constexpr std::size_t kSnapshotsPart = 4;  // pages that need not move leave one part in so many of the host's room

using SharedEntry = PrefixCache::SharedEntry;

bool has_idle_room(const SharedEntry& entry) { return entry->room.use_count() == 1; }
bool is_copying(const SharedEntry& entry) { return entry->copying; }
bool snapshot_is_on_host(const SharedEntry& entry) { return !entry->on_host.empty(); }

SharedEntry first_of(const PrefixCache::Entries& entries, const std::function<bool(const SharedEntry&)>& chosen) {
  const auto found = std::ranges::find_if(entries, chosen);
  return found != entries.end() ? *found : nullptr;
}

}  // namespace

SharedEntry PrefixCache::room_to_give_up() {
  const auto first_idle = [&](const auto& chosen) {
    return first_of(entries_, [&](const SharedEntry& entry) { return has_idle_room(entry) && chosen(entry); });
  };
  if (SharedEntry passed = first_idle(std::mem_fn(&Entry::passed))) return passed;
  if (SharedEntry copied = first_idle(snapshot_is_on_host)) return copied;
  copy_snapshots();
  const auto backlog = std::ranges::count_if(entries_, is_copying);
  if (backlog > 0 && backlog < kLongestBacklog) return nullptr;
  return first_of(entries_, has_idle_room);
}

bool PrefixCache::can_reserve() { return !free_rooms_.empty() || rooms_used_ < room_count_ || room_to_give_up(); }

PrefixCache::Room PrefixCache::take_room() {
  // A passed snapshot gives up its room even below the limit, so that one long conversation stays small.
  const auto passed = [](const SharedEntry& entry) { return entry->passed && has_idle_room(entry); };
  if (free_rooms_.empty() && rooms_used_ < room_count_ && !first_of(entries_, passed)) {
    const std::size_t offset = rooms_used_++ * aligned(snapshot_bytes());
    free_rooms_.push_back(needs_snapshots() ? handles_.add(rooms_.get() + offset, 1) : ops::Handle{});
  }
  if (free_rooms_.empty()) {
    const SharedEntry entry = room_to_give_up();
    if (!entry) return nullptr;
    entry->room.reset();
    if (entry->passed || !snapshot_is_on_host(entry)) drop(entry);
  }
  Room room(new ops::Handle(free_rooms_.back()), [this](const ops::Handle* unused) {
    free_rooms_.push_back(*unused);
    delete unused;
  });
  free_rooms_.pop_back();
  return room;
}

// Drops the oldest entry that has a part on the host alone; with `snapshot`, that part must be its snapshot.
bool PrefixCache::drop_from_host(bool snapshot) {
  SharedEntry oldest =
      first_of(entries_, [](const SharedEntry& entry) { return entry->passed && snapshot_is_on_host(entry); });
  if (!oldest) {
    oldest = first_of(entries_, [&](const SharedEntry& entry) {
      return !entry->room || (!snapshot && std::ranges::count(entry->pages, kNoPage, &CachedPage::on_device) > 0);
    });
  }
  if (oldest) drop(oldest);
  return oldest != nullptr;
}

void PrefixCache::stop_copying(const std::string& error) {
  if (!std::exchange(copies_fail_, true)) spdlog::warn("cached prefixes no longer move to host memory: {}", error);
}

bool PrefixCache::copy_snapshot(const SharedEntry& entry) {
  const std::size_t block = pool_.page_bytes();
  const std::size_t count = (snapshot_bytes() + block - 1) / block;
  if (copies_fail_ || host_snapshots_ == 0 || count > host_.capacity()) return false;
  const auto takes_a_place = [](const SharedEntry& other) { return is_copying(other) || snapshot_is_on_host(other); };
  while (std::ranges::count_if(entries_, takes_a_place) >= host_snapshots_) {
    if (!drop_from_host(true)) return false;
  }
  while (host_.free() < count) {
    if (!drop_from_host(false)) return false;
  }
  std::vector<HostPool::Block> blocks = host_.take(count);
  if (blocks.empty() || std::ranges::count(entries_, entry) == 0) return false;

  std::vector<Copier::Copy> copies;
  for (std::size_t at = 0; at < snapshot_bytes(); at += block) {
    copies.push_back({blocks[at / block].get(), address(entry->room) + at, std::min(block, snapshot_bytes() - at)});
  }
  entry->copying = true;
  copier_.submit(Copier::Urgency::Ahead, Copier::Direction::ToHost, std::move(copies),
                 [this, owner = std::weak_ptr(entry), room = entry->room, blocks](const std::string& error) {
                   if (!error.empty()) stop_copying(error);
                   const SharedEntry copied = owner.lock();
                   if (!copied) return;
                   copied->copying = false;
                   if (error.empty()) copied->on_host = blocks;
                 });
  return true;
}

void PrefixCache::copy_snapshots() {
  if (!needs_snapshots() || !enabled()) return;
  std::ptrdiff_t wanted = std::clamp(room_count_ / 2, 1, kReadyRooms) - (room_count_ - rooms_used_);
  wanted -= std::ssize(free_rooms_);
  wanted -= std::ranges::count_if(entries_, [](const SharedEntry& entry) { return entry->room && entry->passed; });
  std::vector<std::weak_ptr<Entry>> oldest;
  for (const SharedEntry& entry : entries_) {
    if (!entry->room || entry->passed) continue;
    if (wanted-- <= 0) break;
    if (!is_copying(entry) && !snapshot_is_on_host(entry)) oldest.push_back(entry);
  }
  // Room for one copy may cost another of these its place.
  for (const std::weak_ptr<Entry>& next : oldest) {
    if (const SharedEntry entry = next.lock(); entry && !copy_snapshot(entry)) return;
  }
}

// Sees to it that `ready` pages are free, or on the host too, or on their way there.
void PrefixCache::copy_pages(int ready) {
  if (copies_fail_ || host_.capacity() == 0) return;
  std::vector<SharedPage> pages;
  do {
    pages.clear();
    pages = pages_.oldest(ready - pool_.free());
    std::erase_if(pages, [](const SharedPage& page) { return page->on_host || page->copying; });
  } while (pages.size() > host_.free() && drop_from_host(false));
  start_copies(pages, Copier::Urgency::Stalling);
}

// Copies as many of the pages as the host has room for, and says whether there were any.
bool PrefixCache::start_copies(std::span<const SharedPage> pages, Copier::Urgency urgency) {
  const std::vector<HostPool::Block> blocks = host_.take(std::min(pages.size(), host_.free()));
  for (std::size_t first = 0; first < blocks.size(); first += kPagesInAJob) {
    std::vector<std::pair<SharedPage, HostPool::Block>> moves;
    std::vector<Copier::Copy> copies;
    for (std::size_t i = first; i < std::min(first + kPagesInAJob, blocks.size()); ++i) {
      pages[i]->copying = true;
      moves.emplace_back(pages[i], blocks[i]);
      copies.push_back({blocks[i].get(), pool_.address(pages[i]->on_device), pool_.page_bytes()});
    }
    copier_.submit(urgency, Copier::Direction::ToHost, std::move(copies),
                   [this, moves = std::move(moves)](const std::string& error) {
                     if (!error.empty()) stop_copying(error);
                     for (const auto& [page, block] : moves) {
                       page->copying = false;
                       if (error.empty()) page->on_host = block;
                     }
                   });
  }
  return !blocks.empty();
}

bool PrefixCache::move_to_host() {
  std::vector<SharedPage> pages = pages_.oldest(pool_.size());
  const bool under_way = std::ranges::any_of(pages, &CachedPage::copying);
  for (const SharedPage& page : pages) {
    if (page->on_host) pages_.unbind(*page);
  }
  std::erase_if(pages, [](const SharedPage& page) { return page->on_host || page->copying; });
  // A snapshot that found the host full would drop an entry.
  const std::size_t spare = host_.free() - std::min(host_.free(), host_.capacity() / kSnapshotsPart);
  pages.resize(copies_fail_ ? 0 : std::min(pages.size(), spare));
  return start_copies(pages, Copier::Urgency::Ahead) || under_way;
}

void PrefixCache::copy_ahead() {
  copy_snapshots();
  copy_pages(std::min(kReadyPages, pool_.size() / 8));
}

bool PrefixCache::free_pages(int count) {
  while (pool_.free() < count) {
    copy_pages(count);
    const std::vector<SharedPage> oldest = pages_.oldest(count - pool_.free());
    bool freed = false;
    for (const SharedPage& page : oldest) {
      if (!page->on_host) continue;
      pages_.unbind(*page);
      freed = true;
    }
    if (freed || oldest.empty()) continue;
    if (std::ranges::any_of(oldest, &CachedPage::copying)) return false;
    // The host has no room for it, so the entries that need it go.
    const SharedPage& lost = oldest.front();
    entries_.remove_if([&](const SharedEntry& entry) {
      return lost->index < entry->pages.size() && entry->pages[lost->index] == lost;
    });
    pages_.unbind(*lost);
  }
  return true;
}

}  // namespace outrider
