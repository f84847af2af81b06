#pragma once

#include <vector>

#include "engine/memory/page_pool.h"
#include "engine/memory/plan.h"
#include "engine/memory/prefix_cache.h"
#include "engine/memory/request_memory.h"

namespace outrider {

// Gives requests their device memory, within the plan: a state and KV cache pages, some of them from the prefix cache.
// `tokens` is always the number of KV cache indices that the request needs room for.
class Residency {
 public:
  Residency(Model& model, ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout);

  // Makes a new or paused request resident if that leaves `spare_pages`. A new one starts from the longest cached part
  // of `prefix`. Throws if a state cannot be allocated.
  bool admit(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages);
  // Before the request's first prefill step, this takes what has been cached since admit(). Returns Match::shared.
  int skip_cached(RequestMemory& memory, const Prefix& prefix);
  // Returns false if there are too few pages.
  bool grow(RequestMemory& memory, int tokens);
  // Swaps the request out to host memory, from which admit() brings back the same bits.
  void pause(RequestMemory& memory);
  void release(RequestMemory& memory);
  // Attention multiplies unused parts of a page by zero, so numbers that are not finite must not reach another request.
  void scrub(const RequestMemory& memory);
  // Offers the prefix cache the part of the request's prompt at which its state stands.
  void remember(const RequestMemory& memory, const Prefix& prefix);

  [[nodiscard]] const RequestStateLayout& layout() const { return layout_; }
  PrefixCache& prefixes() { return prefixes_; }
  [[nodiscard]] int tokens_in_use() const { return pool_.in_requests() * ops::kPageTokens; }

 private:
  StateBlock take_state();
  void add_pages(RequestMemory& memory, int total);
  void upload_pages(const RequestMemory& memory, std::size_t first);
  void start_from(RequestMemory& memory, const PrefixCache::Match& match);
  bool resume(RequestMemory& memory, int tokens, int spare_pages);

  ops::Device& device_;
  ops::HandleTable& handles_;
  RequestStateLayout layout_;
  PagePool pool_;
  ops::Handle cache_;
  PrefixCache prefixes_;
  std::vector<ops::Buffer> states_;
  std::vector<StateBlock> free_states_;
};

}  // namespace outrider
