#include "engine/memory/fetches.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "ops/step.h"

namespace outrider {

bool Fetches::brings(const Prefix& prefix, const std::vector<std::int32_t>& pages) const {
  const auto present = static_cast<int>(std::ranges::find(pages, kNoPage) - pages.begin()) * ops::kPageTokens;
  return std::ranges::any_of(under_way_, [&](const OwnedPrefix& other) {
    const int shared = prefix.shared_with(other.view());
    return present < prefix.size() ? shared >= present + ops::kPageTokens
                                   : shared == prefix.size() && shared == other.view().size();
  });
}

void Fetches::start(const Prefix& prefix, std::vector<std::int32_t> pages, bool needs_room, bool fork,
                    const Source& source) {
  const PrefixCache::Room room = needs_room ? prefixes_.take_room() : nullptr;
  if (needs_room && !room) return;
  const std::size_t block = pool_.page_bytes();
  std::vector<Target> targets;
  for (std::size_t i = 0; i < pages.size(); ++i) {
    if (pages[i] != kNoPage) {
      pool_.hold({&pages[i], 1}, PagePool::Holder::Request);
      continue;
    }
    pages[i] = pool_.take();
    targets.push_back({false, i, pool_.address(pages[i]), block});
  }
  const std::size_t snapshot = room ? prefixes_.snapshot_bytes() : 0;
  for (std::size_t at = 0; at < snapshot; at += block) {
    targets.push_back({true, at / block, prefixes_.address(room) + at, std::min(block, snapshot - at)});
  }
  const auto fetch = under_way_.emplace(under_way_.end(), prefix);
  source(targets, [this, fetch, pages = std::move(pages), room, fork, blocks = targets.size(),
                   start = std::chrono::steady_clock::now()](const std::string& error) {
    if (error.empty()) {
      spdlog::debug("a cached prefix of {} tokens is back on the device: {} MiB in {} ms", fetch->view().size(),
                    blocks * pool_.page_bytes() >> 20,
                    (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1));
      prefixes_.insert(fetch->view(), pages, room, fork);
    } else {
      spdlog::warn("a cached prefix of {} tokens is lost: {}", fetch->view().size(), error);
    }
    pool_.release(pages, PagePool::Holder::Request);
    under_way_.erase(fetch);
  });
}

Fetches::Source Fetches::from_host(const PrefixCache::SharedEntry& entry) {
  return [this, entry](const std::vector<Target>& targets, Copier::Done done) {
    std::vector<HostPool::Block> blocks;
    std::vector<Copier::Copy> copies;
    for (const Target& target : targets) {
      blocks.push_back(target.snapshot ? entry->on_host[target.index] : entry->pages[target.index]->on_host);
      copies.push_back({target.to, blocks.back().get(), target.bytes});
    }
    copier_.submit(Copier::Urgency::Awaited, Copier::Direction::ToDevice, std::move(copies),
                   [this, entry, blocks = std::move(blocks), done = std::move(done)](const std::string& error) {
                     if (!error.empty()) prefixes_.drop(entry);
                     done(error);
                   });
  };
}

}  // namespace outrider
