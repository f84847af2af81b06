#include "engine/memory/residency.h"

#include <algorithm>
#include <utility>

namespace outrider {
namespace {

constexpr auto kRequest = PagePool::Holder::Request;

PrefixCache::Match find_prefix(const PrefixCache& prefixes, const Sequence& sequence) {
  // Scores come from the prompt's own rows, so all of them must be run.
  return sequence.request.score_prompt ? PrefixCache::Match{} : prefixes.find(sequence.text.tokens);
}

}  // namespace

Residency::Residency(ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout,
                     std::size_t page_bytes)
    : device_(device),
      layout_(layout),
      pool_(device, pages_for(plan.cache_tokens), page_bytes),
      prefixes_(device, pool_, {layout.snapshot_bytes(), plan.device_snapshots, plan.host_snapshots}) {}

void Residency::attach_slot(Sequence& sequence) {
  if (free_slots_.empty()) free_slots_.push_back(slots_.emplace_back(device_.allocate(layout_.bytes)).get());
  std::byte* slot = free_slots_.back();
  free_slots_.pop_back();
  sequence.slot = slot;
  sequence.state = slot + layout_.state;
  sequence.pending = slot + layout_.pending;
  sequence.device_priors = slot + layout_.priors;
  spec::Text& text = sequence.text;
  text.cache = pool_.address(0);
  text.pages = reinterpret_cast<const std::int32_t*>(slot + layout_.page_table);
  text.hidden = {layout_.hidden_row > 0 ? slot : nullptr, layout_.hidden_row};
  if (!sequence.priors.empty()) text.draw.priors = reinterpret_cast<const ops::TokenPrior*>(sequence.device_priors);
}

void Residency::add_pages(Sequence& sequence, int total) {
  while (std::ssize(sequence.pages) < total) {
    if (!pool_.has_free()) prefixes_.free_a_page();
    sequence.pages.push_back(pool_.take());
  }
}

void Residency::upload_pages(const Sequence& sequence, std::size_t first) {
  device_.upload(sequence.slot + layout_.page_table + first * sizeof(std::int32_t),
                 std::as_bytes(std::span(sequence.pages).subspan(first)));
}

void Residency::start_from(Sequence& sequence, const PrefixCache::Match& match) {
  prefixes_.restore(match, sequence.slot + layout_.snapshot());
  sequence.read = sequence.summary.cached_tokens = match.length;
}

bool Residency::admit(Sequence& sequence, int spare_pages) {
  if (!sequence.swapped.empty()) return resume(sequence, spare_pages);
  const PrefixCache::Match match = find_prefix(prefixes_, sequence);
  const int total = pages_for(sequence.reach());
  sequence.pages.assign(match.pages().begin(), match.pages().end());
  pool_.hold(sequence.pages, kRequest);
  if (total - std::ssize(sequence.pages) + spare_pages > pool_.available()) {
    release(sequence);
    return false;
  }
  attach_slot(sequence);
  if (match.length > 0) {
    start_from(sequence, match);
  } else if (layout_.pending > layout_.state) {
    device_.zero(sequence.state, layout_.pending - layout_.state);
  }
  if (!sequence.priors.empty()) device_.upload(sequence.device_priors, std::as_bytes(std::span(sequence.priors)));
  add_pages(sequence, total);
  upload_pages(sequence, 0);
  return true;
}

int Residency::skip_cached(Sequence& sequence) {
  const PrefixCache::Match match = find_prefix(prefixes_, sequence);
  if (match.length > sequence.read) {
    pool_.hold(match.pages(), kRequest);
    pool_.release(std::span(sequence.pages).first(match.pages().size()), kRequest);
    std::ranges::copy(match.pages(), sequence.pages.begin());
    upload_pages(sequence, 0);
    start_from(sequence, match);
  }
  return match.shared;
}

bool Residency::grow(Sequence& sequence) {
  const int had = static_cast<int>(sequence.pages.size());
  const int total = pages_for(sequence.reach());
  if (total <= had) return true;
  if (total - had > pool_.available()) return false;
  add_pages(sequence, total);
  upload_pages(sequence, had);
  return true;
}

void Residency::pause(Sequence& sequence) {
  const std::size_t page = pool_.page_bytes();
  sequence.swapped.resize(layout_.bytes + sequence.pages.size() * page);
  const std::span<std::byte> host = sequence.swapped;
  device_.download(host.first(layout_.bytes), sequence.slot);
  for (std::size_t i = 0; i < sequence.pages.size(); ++i) {
    device_.download(host.subspan(layout_.bytes + i * page, page), pool_.address(sequence.pages[i]));
  }
  release(sequence);
}

bool Residency::resume(Sequence& sequence, int spare_pages) {
  const int total = pages_for(sequence.reach());
  if (total + spare_pages > pool_.available()) return false;
  attach_slot(sequence);
  add_pages(sequence, total);
  const std::vector<std::byte> swapped = std::exchange(sequence.swapped, {});
  const std::span<const std::byte> host = swapped;
  const std::size_t page = pool_.page_bytes();
  device_.upload(sequence.slot, host.first(layout_.bytes));
  for (std::size_t i = 0; layout_.bytes + i * page < host.size(); ++i) {
    device_.upload(pool_.address(sequence.pages[i]), host.subspan(layout_.bytes + i * page, page));
  }
  upload_pages(sequence, 0);
  return true;
}

void Residency::release(Sequence& sequence) {
  pool_.release(sequence.pages, kRequest);
  sequence.pages.clear();
  if (sequence.slot != nullptr) free_slots_.push_back(std::exchange(sequence.slot, nullptr));
}

void Residency::remember(const Sequence& sequence, const Cut& cut, const std::byte* snapshot) {
  prefixes_.store(std::span(sequence.text.tokens).first(cut.position), sequence.pages,
                  snapshot != nullptr ? snapshot : sequence.slot + layout_.snapshot(), cut.fork);
}

}  // namespace outrider
