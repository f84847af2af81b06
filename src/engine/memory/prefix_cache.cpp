#include "engine/memory/prefix_cache.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "engine/memory/request_memory.h"

namespace outrider {

int Prefix::shared_with(const Prefix& other) const {
  if (scope != other.scope) return 0;
  auto shared = static_cast<int>(std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin());
  const auto [mine, theirs] = std::ranges::mismatch(images, other.images);
  if (mine != images.end()) shared = std::min(shared, mine->first);
  if (theirs != other.images.end()) shared = std::min(shared, theirs->first);
  return shared;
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
  if (needs_snapshots()) device_.copy(snapshot, handles_.address(entry->snapshot), limits_.snapshot_bytes);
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
ops::Handle PrefixCache::room_in(Tier tier) {
  std::vector<ops::Handle>& free = free_buffers_[tier];
  const auto oldest = victim(tier);
  const bool passed = oldest != entries_.end() && oldest->passed;
  const auto used = std::ranges::count(entries_, tier, &Entry::tier) + (tier == first_tier() ? reserved_ : 0);
  if (free.empty() && !passed && used < capacity(tier)) {
    const std::size_t bytes = limits_.snapshot_bytes;
    if (bytes == 0) return {};
    buffers_[tier].push_back(tier == Device ? device_.allocate(bytes) : device_.allocate_host(bytes));
    return handles_.add(buffers_[tier].back().get(), 1);
  }
  if (free.empty() && !passed && tier == Device && limits_.on_host > 0) {
    const ops::Handle on_host = room_in(Host);
    device_.copy(handles_.address(on_host), handles_.address(oldest->snapshot), limits_.snapshot_bytes);
    oldest->tier = Host;
    return std::exchange(oldest->snapshot, on_host);
  }
  if (free.empty()) drop(oldest);
  const ops::Handle room = free.back();
  free.pop_back();
  return room;
}

// If the prefix is cached, this counts as a use of it.
bool PrefixCache::touch(const Prefix& prefix, bool fork) {
  const auto same = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.tokens.size() == prefix.tokens.size() &&
           prefix.shared_with(entry.prefix()) == std::ssize(entry.tokens);
  });
  if (same == entries_.end()) return false;
  same->fork = same->fork || fork;
  entries_.splice(entries_.end(), entries_, same);
  return true;
}

std::optional<ops::Handle> PrefixCache::reserve(const Prefix& prefix, bool fork) {
  if (touch(prefix, fork)) return std::nullopt;
  mark_passed(prefix);
  try {
    const ops::Handle room = room_in(first_tier());
    ++reserved_;
    return room;
  } catch (const ops::OutOfMemory& error) {
    spdlog::warn("a prompt was not cached: {}", error.what());
    return std::nullopt;
  }
}

void PrefixCache::store(const Prefix& prefix, std::span<const std::int32_t> pages, ops::Handle room, bool fork) {
  // Two prompts of one step may have asked for the same prefix.
  if (touch(prefix, fork)) return release(room);
  mark_passed(prefix);
  pages = pages.first(prefix.tokens.size() / ops::kPageTokens);
  entries_.push_back({.tokens = {prefix.tokens.begin(), prefix.tokens.end()},
                      .scope = std::string(prefix.scope),
                      .images = {prefix.images.begin(), prefix.images.end()},
                      .pages = {pages.begin(), pages.end()},
                      .snapshot = room,
                      .tier = first_tier(),
                      .fork = fork});
  pool_.hold(pages, PagePool::Holder::Prefix);
  --reserved_;
}

void PrefixCache::release(ops::Handle room) {
  free_buffers_[first_tier()].push_back(room);
  --reserved_;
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
