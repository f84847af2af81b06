#include "engine/memory/residency.h"

#include <algorithm>
#include <utility>

namespace outrider {
namespace {

constexpr auto kRequest = PagePool::Holder::Request;

}  // namespace

Residency::Residency(Model& model, ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout)
    : device_(device),
      handles_(model.handles()),
      layout_(layout),
      pool_(device, pages_for(plan.cache_tokens), model.page_bytes()),
      cache_(handles_.add(pool_.address(0))),
      prefixes_(device, handles_, pool_, {layout.snapshot_bytes(), plan.device_snapshots, plan.host_snapshots}) {}

StateBlock Residency::take_state() {
  if (!free_states_.empty()) {
    const StateBlock state = free_states_.back();
    free_states_.pop_back();
    return state;
  }
  std::byte* data = states_.emplace_back(device_.allocate(layout_.bytes)).get();
  return {.data = data,
          .priors = data + layout_.priors,
          .priors_handle = handles_.add(data + layout_.priors),
          .handles = {.cache = cache_,
                      .pages = handles_.add(data + layout_.page_table),
                      .state = handles_.add(data + layout_.recurrent),
                      .pending = handles_.add(data + layout_.pending),
                      .hidden = layout_.hidden_row > 0 ? handles_.add(data, layout_.hidden_row) : ops::Handle{}}};
}

void Residency::add_pages(RequestMemory& memory, int total) {
  while (std::ssize(memory.pages_) < total) {
    if (!pool_.has_free()) prefixes_.free_a_page();
    memory.pages_.push_back(pool_.take());
  }
}

void Residency::upload_pages(const RequestMemory& memory, std::size_t first) {
  device_.upload(memory.state_.data + layout_.page_table + first * sizeof(std::int32_t),
                 std::as_bytes(std::span(memory.pages_).subspan(first)));
}

void Residency::start_from(RequestMemory& memory, const PrefixCache::Match& match) {
  prefixes_.restore(match, memory.state_.data + layout_.snapshot());
  memory.cached_tokens_ = match.length;
}

bool Residency::admit(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages) {
  if (!memory.swapped_.empty()) return resume(memory, tokens, spare_pages);
  const PrefixCache::Match match = prefixes_.find(prefix);
  const int total = pages_for(tokens);
  memory.pages_.assign(match.pages().begin(), match.pages().end());
  pool_.hold(memory.pages_, kRequest);
  if (total - std::ssize(memory.pages_) + spare_pages > pool_.available()) {
    release(memory);
    return false;
  }
  memory.state_ = take_state();
  if (match.length > 0) {
    start_from(memory, match);
  } else if (layout_.pending > layout_.recurrent) {
    device_.zero(memory.state_.data + layout_.recurrent, layout_.pending - layout_.recurrent);
  }
  add_pages(memory, total);
  upload_pages(memory, 0);
  return true;
}

int Residency::skip_cached(RequestMemory& memory, const Prefix& prefix) {
  const PrefixCache::Match match = prefixes_.find(prefix);
  if (match.length > memory.cached_tokens_) {
    pool_.hold(match.pages(), kRequest);
    pool_.release(std::span(memory.pages_).first(match.pages().size()), kRequest);
    std::ranges::copy(match.pages(), memory.pages_.begin());
    upload_pages(memory, 0);
    start_from(memory, match);
  }
  return match.shared;
}

bool Residency::grow(RequestMemory& memory, int tokens) {
  const int had = static_cast<int>(memory.pages_.size());
  const int total = pages_for(tokens);
  if (total <= had) return true;
  if (total - had > pool_.available()) return false;
  add_pages(memory, total);
  upload_pages(memory, had);
  return true;
}

void Residency::pause(RequestMemory& memory) {
  const std::size_t page = pool_.page_bytes();
  memory.swapped_.resize(layout_.bytes + memory.pages_.size() * page);
  const std::span<std::byte> host = memory.swapped_;
  device_.download(host.first(layout_.bytes), memory.state_.data);
  for (std::size_t i = 0; i < memory.pages_.size(); ++i) {
    device_.download(host.subspan(layout_.bytes + i * page, page), pool_.address(memory.pages_[i]));
  }
  release(memory);
}

bool Residency::resume(RequestMemory& memory, int tokens, int spare_pages) {
  const int total = pages_for(tokens);
  if (total + spare_pages > pool_.available()) return false;
  memory.state_ = take_state();
  add_pages(memory, total);
  const std::vector<std::byte> swapped = std::exchange(memory.swapped_, {});
  const std::span<const std::byte> host = swapped;
  const std::size_t page = pool_.page_bytes();
  device_.upload(memory.state_.data, host.first(layout_.bytes));
  for (std::size_t i = 0; layout_.bytes + i * page < host.size(); ++i) {
    device_.upload(pool_.address(memory.pages_[i]), host.subspan(layout_.bytes + i * page, page));
  }
  upload_pages(memory, 0);
  return true;
}

void Residency::release(RequestMemory& memory) {
  pool_.release(memory.pages_, kRequest);
  memory.pages_.clear();
  if (memory.resident()) free_states_.push_back(std::exchange(memory.state_, {}));
}

void Residency::scrub(const RequestMemory& memory) {
  prefixes_.clear();
  for (const std::int32_t page : memory.pages_) {
    if (pool_.held_by_one_request(page)) device_.zero(pool_.address(page), pool_.page_bytes());
  }
}

void Residency::remember(const RequestMemory& memory, const Prefix& prefix) {
  const std::optional<ops::Handle> room = prefixes_.reserve(prefix, false);
  if (!room) return;
  if (*room) device_.copy(handles_.address(*room), memory.state_.data + layout_.snapshot(), layout_.snapshot_bytes());
  prefixes_.store(prefix, memory.pages_, *room, false);
}

}  // namespace outrider
