#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/memory/image_key.h"
#include "engine/memory/page_pool.h"
#include "text/token.h"

namespace outrider {

// The first tokens of a prompt.
struct Prefix {
  std::span<const TokenId> tokens;
  std::string_view scope;                 // prefixes of different scopes have nothing in common
  std::span<const ImageKey> images = {};  // in order; they may reach or lie beyond the tokens

  [[nodiscard]] Prefix first(std::size_t count) const { return {tokens.first(count), scope, images}; }
  // Counts the tokens before the first token or image that differs.
  [[nodiscard]] int shared_with(const Prefix& other) const;
};

// Prefixes that need no prefill again: their KV cache pages, and a snapshot of the recurrent state at their end.
// New snapshots stay on the device, older ones move to the host, and the oldest go. No copy blocks the caller.
class PrefixCache {
 public:
  struct Limits {
    std::size_t snapshot_bytes = 0;  // without any state, every whole page of a prefix can be resumed from
    int on_device = 0;
    int on_host = 0;
  };
  enum Tier : std::uint8_t { Device, Host };
  struct Entry {
    std::vector<TokenId> tokens;
    std::string scope;
    std::vector<ImageKey> images;
    std::vector<std::int32_t> pages;
    ops::Handle snapshot;  // its elements are bytes
    Tier tier = Host;
    bool fork = false;    // several conversations are likely to part here
    bool passed = false;  // its conversation has two later snapshots

    [[nodiscard]] Prefix prefix() const { return {tokens, scope, images}; }
  };
  // Lasts until the cache next changes.
  struct Match {
    const Entry* entry = nullptr;
    int length = 0;  // that can be resumed from
    int shared = 0;  // the most tokens in common with any entry

    [[nodiscard]] std::span<const std::int32_t> pages() const {
      return entry == nullptr ? std::span<const std::int32_t>()
                              : std::span(entry->pages).first(length / ops::kPageTokens);
    }
  };

  PrefixCache(ops::Device& device, ops::HandleTable& handles, PagePool& pool, const Limits& limits)
      : device_(device), handles_(handles), pool_(pool), limits_(limits) {}

  [[nodiscard]] bool enabled() const { return limits_.on_device + limits_.on_host > 0; }
  [[nodiscard]] bool needs_snapshots() const { return limits_.snapshot_bytes > 0; }
  [[nodiscard]] Match find(const Prefix& prefix) const;
  void restore(const Match& match, std::byte* snapshot);
  // Whether another room can be reserved before those that are have been stored or released.
  [[nodiscard]] bool can_reserve() const { return reserved_ < capacity(first_tier()); }
  // Gives room for the prefix's snapshot, or nothing if the prefix is cached already or the memory cannot be had.
  std::optional<ops::Handle> reserve(const Prefix& prefix, bool fork);
  // The prefix fills the first pages exactly, and the work that fills the room must be queued.
  void store(const Prefix& prefix, std::span<const std::int32_t> pages, ops::Handle room, bool fork);
  void release(ops::Handle room);
  // The pool must have an available page that is not free.
  void free_a_page();
  void clear();

 private:
  using Entries = std::list<Entry>;  // the least recently used first

  [[nodiscard]] Tier first_tier() const { return limits_.on_device > 0 ? Device : Host; }
  [[nodiscard]] int capacity(Tier tier) const { return tier == Device ? limits_.on_device : limits_.on_host; }
  bool touch(const Prefix& prefix, bool fork);
  void mark_passed(const Prefix& prefix);
  Entries::iterator victim(Tier tier);
  ops::Handle room_in(Tier tier);
  void drop(Entries::iterator entry);

  ops::Device& device_;
  ops::HandleTable& handles_;
  PagePool& pool_;
  Limits limits_;
  Entries entries_;
  std::array<std::vector<ops::Buffer>, 2> buffers_;  // by tier; they are reused, since a copy may still be under way
  std::array<std::vector<ops::Handle>, 2> free_buffers_;
  int reserved_ = 0;
};

}  // namespace outrider
