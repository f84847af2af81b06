#include "engine/memory/disk_tier.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <exception>
#include <ranges>
#include <span>
#include <utility>

#include "ops/step.h"

namespace outrider {
namespace {

constexpr int kThreads = 8;  // an NVMe disk needs several reads under way to reach its rate
// A job's pages cannot leave the device, and a slow disk must not hold on to many.
constexpr std::size_t kBlocksInAJob = 32;
constexpr auto kLongestFlush = std::chrono::seconds(20);

enum class Kind : std::uint8_t { Scope, Page, Snapshot, ForkSnapshot };

Digest scope_key(Hasher& hasher, const Digest& identity, const Prefix& prefix) {
  return hasher.add(identity).add(Kind::Scope).add(BlockFiles::kVersion).add_text(prefix.scope).finish();
}

Digest page_key(Hasher& hasher, const Digest& before, const Prefix& prefix, int start) {
  hasher.add(before).add(Kind::Page).add_bytes(std::as_bytes(prefix.tokens.subspan(start, ops::kPageTokens)));
  for (const ImageKey& image : prefix.images) {
    if (image.first < start + ops::kPageTokens && image.first + image.count > start) hasher.add(image);
  }
  return hasher.finish();
}

Digest snapshot_key(Hasher& hasher, const Digest& last_page, bool fork, std::size_t part) {
  return hasher.add(last_page).add(fork ? Kind::ForkSnapshot : Kind::Snapshot).add(part).finish();
}

}  // namespace

// One entry on its way to the disk. It is given up if the cache drops the entry meanwhile.
struct DiskTier::Save {
  std::weak_ptr<PrefixCache::Entry> entry;
  OwnedPrefix prefix;
  std::size_t pages;
  bool fork;
  std::vector<BlockFiles::Block> blocks;  // the pages, and then the snapshot's parts
  std::vector<std::size_t> missing;       // of those
  std::size_t begun = 0;                  // of the missing
};

DiskTier::DiskTier(ops::Device& device, PagePool& pool, PrefixCache& prefixes, const DiskOptions& options)
    : pool_(pool),
      prefixes_(prefixes),
      identity_(options.identity),
      files_(options.cache_dir, options.bytes),
      copier_(device, pool.page_bytes(), kThreads) {}

std::size_t DiskTier::snapshot_parts() const {
  return (prefixes_.snapshot_bytes() + pool_.page_bytes() - 1) / pool_.page_bytes();
}

bool DiskTier::has_snapshot(Hasher& hasher, const Digest& last_page, bool fork) const {
  for (std::size_t part = 0; part < snapshot_parts(); ++part) {
    if (!files_.has(snapshot_key(hasher, last_page, fork, part))) return false;
  }
  return true;
}

DiskTier::Match DiskTier::find(const Prefix& prefix, int beyond) const {
  if (prefix.size() < beyond + ops::kPageTokens) return {};
  Hasher hasher;
  std::vector<Digest> pages;
  Digest key = scope_key(hasher, identity_, prefix);
  for (int start = 0; start + ops::kPageTokens <= prefix.size(); start += ops::kPageTokens) {
    key = page_key(hasher, key, prefix, start);
    if (!files_.has(key)) break;
    pages.push_back(key);
  }
  for (; std::ssize(pages) * ops::kPageTokens > beyond; pages.pop_back()) {
    for (const bool fork : {false, true}) {
      if (has_snapshot(hasher, pages.back(), fork))
        return {static_cast<int>(pages.size()) * ops::kPageTokens, fork, pages};
    }
  }
  return {};
}

Fetches::Source DiskTier::source(const Match& match) {
  return [this, match](const std::vector<Fetches::Target>& targets, Copier::Done done) {
    const auto read = [this, match, targets](const Copier::Lane& lane, std::size_t i) {
      const Fetches::Target& target = targets[i];
      Hasher hasher;
      const Digest key = target.snapshot ? snapshot_key(hasher, match.pages.back(), match.fork, target.index)
                                         : match.pages[target.index];
      files_.read(key, {lane.buffer(), target.bytes});
      try {
        lane.copy(Copier::Direction::ToDevice, {target.to, lane.buffer(), target.bytes});
      } catch (const std::exception&) {
        // The request must not find it again, and wait for ever.
        files_.forget(key);
        throw;
      }
    };
    copier_.submit(Copier::Urgency::Awaited, targets.size(), read, std::move(done));
  };
}

// Each block counts as used a little before the one that it follows, so the folder loses a prefix from its end.
void DiskTier::list_blocks(Save& save) {
  const Prefix prefix = save.prefix.view();
  const std::size_t block = pool_.page_bytes();
  auto used = std::chrono::system_clock::now();
  const auto add = [&](const Digest& key, std::size_t bytes) {
    save.blocks.push_back({key, bytes, used -= std::chrono::nanoseconds(100)});
  };
  Hasher hasher;
  Digest key = scope_key(hasher, identity_, prefix);
  for (int start = 0; start < prefix.size(); start += ops::kPageTokens) {
    key = page_key(hasher, key, prefix, start);
    add(key, block);
  }
  for (std::size_t part = 0; part < snapshot_parts(); ++part) {
    add(snapshot_key(hasher, key, save.fork, part), std::min(block, prefixes_.snapshot_bytes() - part * block));
  }
  save.missing = files_.prepare(save.blocks);
}

// As in memory, a conversation keeps its newest snapshot, the one before it, and those where others part from it.
void DiskTier::remove_passed(const Save& save) {
  if (snapshot_parts() == 0) return;
  Hasher hasher;
  bool nearest = true;
  for (std::size_t page = save.pages - 1; page-- > 0;) {
    const Digest& key = save.blocks[page].key;
    if (!has_snapshot(hasher, key, false) || std::exchange(nearest, false)) continue;
    for (std::size_t part = 0; part < snapshot_parts(); ++part) files_.remove(snapshot_key(hasher, key, false, part));
  }
}

void DiskTier::start_save() {
  const auto newest_first = std::views::reverse(prefixes_.entries());
  const auto next =
      std::ranges::find_if(newest_first, [](const auto& entry) { return !entry->saved && !entry->passed; });
  if (next == newest_first.end()) return;
  PrefixCache::Entry& entry = **next;
  entry.saved = saving_ = true;
  const auto save = std::make_shared<Save>(Save{*next, entry.owned, entry.pages.size(), entry.fork});
  copier_.submit(
      Copier::Urgency::Ahead, 1, [this, save](const Copier::Lane&, std::size_t) { list_blocks(*save); },
      [this, save](const std::string& error) { error.empty() ? write_more(save) : end_save(save, error); });
}

void DiskTier::write_more(const std::shared_ptr<Save>& save) {
  const PrefixCache::SharedEntry entry = save->entry.lock();
  if (save->begun == save->missing.size()) return end_save(save, {});
  if (std::ranges::count(prefixes_.entries(), entry) == 0) {
    saving_ = false;
    return;
  }
  struct Write {
    BlockFiles::Block block;
    const std::byte* from;
    bool on_device;
  };
  std::vector<Write> writes;
  // These keep each source as it is until the job has ended.
  std::vector<HostPool::Block> blocks;
  std::vector<std::int32_t> pages;
  PrefixCache::Room room;
  for (; save->begun < save->missing.size() && writes.size() < kBlocksInAJob; ++save->begun) {
    const std::size_t index = save->missing[save->begun];
    const BlockFiles::Block& block = save->blocks[index];
    if (index >= save->pages && entry->on_host.empty()) {
      room = entry->room;
      writes.push_back({block, prefixes_.address(room) + (index - save->pages) * pool_.page_bytes(), true});
    } else if (index >= save->pages) {
      writes.push_back({block, blocks.emplace_back(entry->on_host[index - save->pages]).get(), false});
    } else if (const CachedPage& page = *entry->pages[index]; page.on_host) {
      writes.push_back({block, blocks.emplace_back(page.on_host).get(), false});
    } else {
      writes.push_back({block, pool_.address(pages.emplace_back(page.on_device)), true});
    }
  }
  pool_.hold(pages, PagePool::Holder::Request);
  copier_.submit(
      Copier::Urgency::Ahead, writes.size(),
      [this, writes](const Copier::Lane& lane, std::size_t i) {
        const auto& [block, from, on_device] = writes[i];
        if (on_device) lane.copy(Copier::Direction::ToHost, {lane.buffer(), from, block.bytes});
        files_.write(block, {on_device ? lane.buffer() : from, block.bytes});
      },
      [this, save, blocks, pages, room](const std::string& error) {
        pool_.release(pages, PagePool::Holder::Request);
        error.empty() ? write_more(save) : end_save(save, error);
      });
}

// What was written of an entry that failed is removed, so that a full disk does not stay full.
void DiskTier::end_save(const std::shared_ptr<Save>& save, const std::string& error) {
  const bool failed = !error.empty();
  const int tokens = save->prefix.view().size();
  if (failed && !failing_) spdlog::warn("a prefix of {} tokens is not kept on disk: {}", tokens, error);
  if (!failed) spdlog::debug("a prefix of {} tokens is on disk, with {} new files", tokens, save->missing.size());
  if (failed || !save->missing.empty()) failing_ = failed;
  copier_.submit(
      Copier::Urgency::Ahead, 1,
      [this, save, failed](const Copier::Lane&, std::size_t) {
        if (!failed) return remove_passed(*save);
        for (std::size_t i = 0; i < save->begun; ++i) files_.remove(save->blocks[save->missing[i]].key);
      },
      [this](const std::string&) { saving_ = false; });
}

void DiskTier::discard(const Prefix& prompt) {
  const auto remove = [this, owned = OwnedPrefix(prompt)](const Copier::Lane&, std::size_t) {
    const Prefix prefix = owned.view();
    Hasher hasher;
    Digest key = scope_key(hasher, identity_, prefix);
    for (int start = 0; start + ops::kPageTokens <= prefix.size(); start += ops::kPageTokens) {
      key = page_key(hasher, key, prefix, start);
      files_.remove(key);
      for (std::size_t part = 0; part < snapshot_parts(); ++part) {
        for (const bool fork : {false, true}) {
          if (const Digest snapshot = snapshot_key(hasher, key, fork, part); files_.has(snapshot))
            files_.remove(snapshot);
        }
      }
    }
  };
  copier_.submit(Copier::Urgency::Awaited, 1, remove, [](const std::string&) {});
}

void DiskTier::poll() {
  copier_.poll();
  if (!saving_) start_save();
}

void DiskTier::flush() {
  const auto deadline = std::chrono::steady_clock::now() + kLongestFlush;
  for (poll(); copier_.busy() && std::chrono::steady_clock::now() < deadline; poll()) copier_.wait();
}

}  // namespace outrider
