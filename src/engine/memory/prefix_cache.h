#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/memory/cached_pages.h"
#include "engine/memory/copier.h"
#include "engine/memory/host_pool.h"
#include "engine/memory/page_pool.h"
#include "engine/memory/prefix.h"

namespace outrider {

// Prefixes that need no prefill again: their KV cache pages, and a snapshot of the recurrent state at their end.
// A new snapshot is in one of a few rooms that steps can write to. As rooms or pages run short, the least recently used
// are copied to host memory ahead of need, so that giving them up costs no time. When that is full, the oldest go.
class PrefixCache {
 public:
  static constexpr int kHostRooms = 4;  // on a GPU these are pinned, so they are few

  struct Limits {
    std::size_t snapshot_bytes = 0;  // without any state, every whole page of a prefix can be resumed from
    int on_device = 0;               // snapshots; with none, the rooms are some of those on the host
    int on_host = 0;
    std::size_t host_bytes = 0;  // for snapshots and pages together
  };
  // A room is free again when its last owner lets go, so a copy under way owns it too. Its elements are bytes.
  using Room = std::shared_ptr<const ops::Handle>;
  struct Entry {
    OwnedPrefix owned;
    std::vector<SharedPage> pages;
    Room room;
    std::vector<HostPool::Block> on_host;  // the snapshot
    bool copying = false;                  // the snapshot, to the host
    bool fork = false;                     // several conversations are likely to part here
    bool passed = false;                   // its conversation has two later snapshots
    bool saved = false;                    // offered to the disk since it was last used

    [[nodiscard]] Prefix prefix() const { return owned.view(); }
  };
  using SharedEntry = std::shared_ptr<Entry>;
  using Entries = std::list<SharedEntry>;  // the least recently used first
  struct Match {
    SharedEntry entry;
    int length = 0;  // that can be resumed from
    int shared = 0;  // the most tokens in common with any entry
  };

  // The copier must be stopped before this is destroyed.
  PrefixCache(ops::Device& device, ops::HandleTable& handles, PagePool& pool, Copier& copier, const Limits& limits);

  [[nodiscard]] bool enabled() const { return room_count_ > 0; }
  [[nodiscard]] bool needs_snapshots() const { return limits_.snapshot_bytes > 0; }
  [[nodiscard]] std::size_t snapshot_bytes() const { return limits_.snapshot_bytes; }
  [[nodiscard]] const Entries& entries() const { return entries_; }

  // With `on_device`, only entries whose pages are all there count.
  [[nodiscard]] Match find(const Prefix& prefix, bool on_device = false) const;
  // Counts as a use of the match.
  void touch(const Match& match);
  // Gives each whole page of the prefix as the pool has it, or kNoPage.
  [[nodiscard]] std::vector<std::int32_t> pages_on_device(const Prefix& prefix) const;
  // The caller waits only if the entry's snapshot has no room.
  void restore(const Entry& entry, std::byte* snapshot);

  // Whether a room can be had now. If not, one can when a copy has ended or a reserved one is stored or released.
  [[nodiscard]] bool can_reserve();
  // Gives room for the prefix's snapshot, or nothing if the prefix is cached already or there is no room now.
  std::optional<ops::Handle> reserve(const Prefix& prefix, bool fork);
  // The prefix fills the first pages exactly, and the work that fills the room must be queued.
  void store(const Prefix& prefix, std::span<const std::int32_t> pages, ops::Handle room, bool fork);
  void release(ops::Handle room);
  // Gives a room for a snapshot that is to be fetched, or null.
  Room take_room();
  // As store(), for a prefix that was fetched. Without a room, only the entries that exist gain its pages.
  void insert(const Prefix& prefix, std::span<const std::int32_t> pages, Room room, bool fork);
  [[nodiscard]] std::byte* address(const Room& room) const { return handles_.address(*room); }

  // Makes `count` of the pool's available pages free. Returns false if that has to wait for copies.
  bool free_pages(int count);
  // Starts the copies that let the next rooms and pages be given up at once.
  void copy_ahead();
  // Frees the pages that no request holds, as far as the host has room for them without dropping anything. Returns
  // whether more will follow when copies have ended.
  bool move_to_host();
  void renumber(const std::map<std::int32_t, std::int32_t>& moved) { pages_.renumber(moved); }
  void drop(const SharedEntry& entry) { entries_.remove(entry); }
  void clear() { entries_.clear(); }

 private:
  [[nodiscard]] Match longest_shared(const Prefix& prefix) const;
  SharedEntry touch(const Prefix& prefix, bool fork);
  void mark_passed(const Prefix& prefix);
  Room take_reserved(ops::Handle room);

  // These are in prefix_eviction.cpp.
  SharedEntry room_to_give_up();
  bool drop_from_host(bool snapshot);
  void copy_pages(int ready);
  bool start_copies(std::span<const SharedPage> pages, Copier::Urgency urgency);
  void copy_snapshots();
  bool copy_snapshot(const SharedEntry& entry);
  void stop_copying(const std::string& error);

  ops::Device& device_;
  ops::HandleTable& handles_;
  PagePool& pool_;
  Copier& copier_;
  Limits limits_;
  int room_count_;
  int host_snapshots_;  // the most outside the rooms
  ops::Buffer rooms_;
  std::vector<ops::Handle> free_rooms_;
  int rooms_used_ = 0;  // so far; the memory of the others is untouched
  HostPool host_;
  bool copies_fail_ = false;
  CachedPages pages_;
  std::vector<Room> reserved_;
  Entries entries_;
};

}  // namespace outrider
