#include "engine/memory/prefix_cache.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <new>
#include <utility>

#include "engine/memory/request_state.h"

namespace outrider {

int common_length(std::span<const TokenId> a, std::span<const TokenId> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

PrefixCache::Match PrefixCache::find(std::span<const TokenId> prompt) const {
  Match best;
  for (const Entry& entry : entries_) {
    const int shared = common_length(entry.tokens, prompt.first(prompt.size() - 1));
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
  if (entry->on_device != nullptr) {
    device_.copy(snapshot, entry->on_device, limits_.snapshot_bytes);
  } else if (needs_snapshots()) {
    device_.upload(snapshot, entry->on_host);
  }
  entry->passed = false;
  entries_.splice(entries_.end(), entries_, entry);
}

// A conversation keeps the snapshot before its newest too, for a turn that is edited or tried again.
void PrefixCache::mark_passed(std::span<const TokenId> tokens) {
  Entry* nearest = nullptr;
  for (Entry& entry : entries_) {
    if (common_length(entry.tokens, tokens) < std::ssize(entry.tokens)) continue;
    entry.passed = !entry.fork;
    if (nearest == nullptr || entry.tokens.size() > nearest->tokens.size()) nearest = &entry;
  }
  if (nearest != nullptr) nearest->passed = false;
}

PrefixCache::Entries::iterator PrefixCache::victim(bool on_device) {
  const auto in_tier = [&](const Entry& entry) { return (entry.on_device != nullptr) == on_device; };
  const auto passed =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return in_tier(entry) && entry.passed; });
  return passed != entries_.end() ? passed : std::ranges::find_if(entries_, in_tier);
}

// A passed snapshot gives up its memory even below the limit, so that one long conversation stays small.
std::vector<std::byte> PrefixCache::host_room() {
  const auto oldest = victim(false);
  const auto used = std::ranges::count(entries_, nullptr, &Entry::on_device);
  if (oldest == entries_.end() || (used < limits_.on_host && !oldest->passed)) {
    return std::vector<std::byte>(limits_.snapshot_bytes);
  }
  std::vector<std::byte> room = std::move(oldest->on_host);
  drop(oldest);
  return room;
}

std::byte* PrefixCache::device_room() {
  if (free_buffers_.empty()) {
    const auto oldest = victim(true);
    const bool passed = oldest != entries_.end() && oldest->passed;
    if (!passed && std::ssize(buffers_) < limits_.on_device) {
      return buffers_.emplace_back(device_.allocate(limits_.snapshot_bytes)).get();
    }
    if (!passed && limits_.on_host > 0) {
      oldest->on_host = host_room();
      device_.download(oldest->on_host, oldest->on_device);
      return std::exchange(oldest->on_device, nullptr);
    }
    drop(oldest);
  }
  std::byte* room = free_buffers_.back();
  free_buffers_.pop_back();
  return room;
}

void PrefixCache::store(std::span<const TokenId> tokens, std::span<const std::int32_t> pages, const std::byte* snapshot,
                        bool fork) {
  const auto same =
      std::ranges::find_if(entries_, [&](const Entry& e) { return std::ranges::equal(e.tokens, tokens); });
  if (same != entries_.end()) {
    same->fork = same->fork || fork;
    entries_.splice(entries_.end(), entries_, same);
    return;
  }
  mark_passed(tokens);
  pages = pages.first(tokens.size() / ops::kPageTokens);
  Entry entry{.tokens = {tokens.begin(), tokens.end()}, .pages = {pages.begin(), pages.end()}, .fork = fork};
  try {
    if (limits_.on_device > 0) {
      entry.on_device = device_room();
      device_.copy(entry.on_device, snapshot, limits_.snapshot_bytes);
    } else {
      entry.on_host = host_room();
      if (needs_snapshots()) device_.download(entry.on_host, snapshot);
    }
  } catch (const ops::OutOfMemory& error) {
    spdlog::warn("a prompt was not cached: {}", error.what());
    return;
  } catch (const std::bad_alloc&) {
    spdlog::warn("a prompt was not cached: out of host memory");
    return;
  }
  pool_.hold(entry.pages, PagePool::Holder::Prefix);
  entries_.push_back(std::move(entry));
}

void PrefixCache::drop(Entries::iterator entry) {
  pool_.release(entry->pages, PagePool::Holder::Prefix);
  if (entry->on_device != nullptr) free_buffers_.push_back(entry->on_device);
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
