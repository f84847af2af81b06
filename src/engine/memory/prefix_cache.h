#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "engine/memory/page_pool.h"
#include "text/token.h"

namespace outrider {

int common_length(std::span<const TokenId> a, std::span<const TokenId> b);

// Prompt prefixes that need not be read again: their pages, and a snapshot of the recurrent state at their end.
// New snapshots stay on the device, older ones move to the host, and the oldest go.
class PrefixCache {
 public:
  struct Limits {
    std::size_t snapshot_bytes = 0;  // without any state, every whole page of a prefix can be resumed from
    int on_device = 0;
    int on_host = 0;
  };
  struct Entry {
    std::vector<TokenId> tokens;
    std::vector<std::int32_t> pages;
    std::byte* on_device = nullptr;
    std::vector<std::byte> on_host;
    bool fork = false;    // several conversations are likely to part here
    bool passed = false;  // its conversation has two later snapshots
  };
  // Lasts until the cache next changes.
  struct Match {
    const Entry* entry = nullptr;
    int length = 0;  // that can be resumed from, which leaves at least one token to read
    int shared = 0;  // the most tokens in common with any entry

    [[nodiscard]] std::span<const std::int32_t> pages() const {
      return entry == nullptr ? std::span<const std::int32_t>()
                              : std::span(entry->pages).first(length / ops::kPageTokens);
    }
  };

  PrefixCache(ops::Device& device, PagePool& pool, const Limits& limits)
      : device_(device), pool_(pool), limits_(limits) {}

  [[nodiscard]] bool enabled() const { return limits_.on_device + limits_.on_host > 0; }
  [[nodiscard]] bool needs_snapshots() const { return limits_.snapshot_bytes > 0; }
  [[nodiscard]] Match find(std::span<const TokenId> prompt) const;
  void restore(const Match& match, std::byte* snapshot);
  // `tokens` fill the first pages exactly. Does nothing if memory for the snapshot cannot be had.
  void store(std::span<const TokenId> tokens, std::span<const std::int32_t> pages, const std::byte* snapshot,
             bool fork);
  // The pool must have an available page that is not free.
  void free_a_page();
  void clear();

 private:
  using Entries = std::list<Entry>;  // the least recently used first

  void mark_passed(std::span<const TokenId> tokens);
  Entries::iterator victim(bool on_device);
  std::vector<std::byte> host_room();
  std::byte* device_room();
  void drop(Entries::iterator entry);

  ops::Device& device_;
  PagePool& pool_;
  Limits limits_;
  Entries entries_;
  std::vector<ops::Buffer> buffers_;
  std::vector<std::byte*> free_buffers_;
};

}  // namespace outrider
