#include "engine/memory/prefix_cache.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "engine/memory/request_memory.h"

namespace outrider {

int Prefix::shared_with(const Prefix& other) const {
  if (scope != other.scope) return 0;
  return static_cast<int>(std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin());
}

PrefixCache::Match PrefixCache::find(const Prefix& prefix) const {
  Match best;
  for (const Entry& entry : entries_) {
    const int shared = prefix.shared_with(entry.prefix());
    best.shared = std::max(best.shared, shared);
    if (whole_pages(shared) > best.length && (!needs_snapshots() || shared == std::ssize(entry.tokens))) {
      best.entry = &entry;
      best.length = whole_pages(shared);
    }
  }
  return best;
}

void PrefixCache::restore(const Match& match, std::byte* snapshot) {
  const auto entry = std::ranges::find(entries_, match.entry, [](const Entry& e) { return &e; });
  if (needs_snapshots()) device_.copy(snapshot, entry->snapshot, limits_.snapshot_bytes);
  entry->passed = false;
  entries_.splice(entries_.end(), entries_, entry);
}

// A conversation keeps the snapshot before its newest too, for a turn that is edited or tried again.
void PrefixCache::mark_passed(const Prefix& prefix) {
  Entry* nearest = nullptr;
  for (Entry& entry : entries_) {
    if (prefix.shared_with(entry.prefix()) < std::ssize(entry.tokens)) continue;
    entry.passed = !entry.fork;
    if (nearest == nullptr || entry.tokens.size() > nearest->tokens.size()) nearest = &entry;
  }
  if (nearest != nullptr) nearest->passed = false;
}

PrefixCache::Entries::iterator PrefixCache::victim(Tier tier) {
  const auto in_tier = [&](const Entry& entry) { return entry.tier == tier; };
  const auto passed =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return in_tier(entry) && entry.passed; });
  return passed != entries_.end() ? passed : std::ranges::find_if(entries_, in_tier);
}

// A passed snapshot gives up its memory even below the limit, so that one long conversation stays small.
std::byte* PrefixCache::room_in(Tier tier) {
  std::vector<std::byte*>& free = free_buffers_[tier];
  const auto oldest = victim(tier);
  const bool passed = oldest != entries_.end() && oldest->passed;
  const auto used = std::ranges::count(entries_, tier, &Entry::tier);
  if (free.empty() && !passed && used < (tier == Device ? limits_.on_device : limits_.on_host)) {
    const std::size_t bytes = limits_.snapshot_bytes;
    if (bytes == 0) return nullptr;
    return buffers_[tier].emplace_back(tier == Device ? device_.allocate(bytes) : device_.allocate_host(bytes)).get();
  }
  if (free.empty() && !passed && tier == Device && limits_.on_host > 0) {
    std::byte* on_host = room_in(Host);
    device_.copy(on_host, oldest->snapshot, limits_.snapshot_bytes);
    oldest->tier = Host;
    return std::exchange(oldest->snapshot, on_host);
  }
  if (free.empty()) drop(oldest);
  std::byte* room = free.back();
  free.pop_back();
  return room;
}

void PrefixCache::store(const Prefix& prefix, std::span<const std::int32_t> pages, const std::byte* snapshot,
                        bool fork) {
  const std::span<const TokenId> tokens = prefix.tokens;
  const auto same = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.tokens.size() == tokens.size() && prefix.shared_with(entry.prefix()) == std::ssize(tokens);
  });
  if (same != entries_.end()) {
    same->fork = same->fork || fork;
    entries_.splice(entries_.end(), entries_, same);
    return;
  }
  mark_passed(prefix);
  pages = pages.first(tokens.size() / ops::kPageTokens);
  Entry entry{.tokens = {tokens.begin(), tokens.end()},
              .scope = std::string(prefix.scope),
              .pages = {pages.begin(), pages.end()},
              .fork = fork};
  try {
    entry.tier = limits_.on_device > 0 ? Device : Host;
    entry.snapshot = room_in(entry.tier);
  } catch (const ops::OutOfMemory& error) {
    spdlog::warn("a prompt was not cached: {}", error.what());
    return;
  }
  if (needs_snapshots()) device_.copy(entry.snapshot, snapshot, limits_.snapshot_bytes);
  pool_.hold(entry.pages, PagePool::Holder::Prefix);
  entries_.push_back(std::move(entry));
}

void PrefixCache::drop(Entries::iterator entry) {
  pool_.release(entry->pages, PagePool::Holder::Prefix);
  free_buffers_[entry->tier].push_back(entry->snapshot);
  entries_.erase(entry);
}

// Dropping a prefix of another entry, or of a running request, would free nothing.
void PrefixCache::free_a_page() {
  drop(
      std::ranges::find_if(entries_, [&](const Entry& entry) { return pool_.held_by_one_prefix(entry.pages.back()); }));
}

void PrefixCache::clear() {
  while (!entries_.empty()) drop(entries_.begin());
}

}  // namespace outrider
