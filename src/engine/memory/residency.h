#pragma once

#include <vector>

#include "engine/memory/page_pool.h"
#include "engine/memory/prefix_cache.h"
#include "engine/memory/request_state.h"
#include "engine/options.h"
#include "engine/sequence.h"

namespace outrider {

// Gives requests their device memory, within the plan: a slot and pages, some of them from the prefix cache.
class Residency {
 public:
  Residency(ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout, std::size_t page_bytes);

  // Makes a new or paused sequence resident if that leaves `spare_pages`. Throws if a slot cannot be allocated.
  bool admit(Sequence& sequence, int spare_pages);
  // Before its first prompt step: skips what has been cached since it was admitted. Returns Match::shared.
  int skip_cached(Sequence& sequence);
  // Adds pages up to its reach, if there are any.
  bool grow(Sequence& sequence);
  // Moves it to host memory, from which admit() brings back the same bits.
  void pause(Sequence& sequence);
  void release(Sequence& sequence);
  // Offers the first tokens of its prompt to the prefix cache. Without a snapshot its state must be at the cut.
  void remember(const Sequence& sequence, const Cut& cut, const std::byte* snapshot = nullptr);

  [[nodiscard]] const RequestStateLayout& layout() const { return layout_; }
  PrefixCache& prefixes() { return prefixes_; }
  [[nodiscard]] int tokens_in_use() const { return pool_.in_requests() * ops::kPageTokens; }

 private:
  void attach_slot(Sequence& sequence);
  void add_pages(Sequence& sequence, int total);
  void upload_pages(const Sequence& sequence, std::size_t first);
  void start_from(Sequence& sequence, const PrefixCache::Match& match);
  bool resume(Sequence& sequence, int spare_pages);

  ops::Device& device_;
  RequestStateLayout layout_;
  PagePool pool_;
  PrefixCache prefixes_;
  std::vector<ops::Buffer> slots_;
  std::vector<std::byte*> free_slots_;
};

}  // namespace outrider
