#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/memory/copier.h"
#include "engine/memory/fetches.h"
#include "engine/memory/page_pool.h"
#include "engine/memory/plan.h"
#include "engine/memory/prefix_cache.h"
#include "engine/memory/request_memory.h"

namespace outrider {

class DiskTier;
struct DiskOptions;

enum class Admission : std::uint8_t {
  Done,
  Later,  // it waits for copies, and others may go first; ask again after poll()
  Full,   // ask again when a request has ended, or poll() says so
};

// Gives requests their device memory, within the plan: a state and KV cache pages, some of them from the prefix cache.
// `tokens` is always the number of KV cache indices that the request needs room for.
// Whatever moves between the device, the host and the disk is copied by other threads.
class Residency {
 public:
  // With `disk`, the prefix cache has a tier there. Throws if its folder cannot be used.
  // With `space`, the pages share their memory with weights.
  Residency(Model& model, ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout,
            const DiskOptions* disk = nullptr, ops::PageSpace* space = nullptr);
  Residency(const Residency&) = delete;
  Residency& operator=(const Residency&) = delete;
  ~Residency();

  // Makes a new or paused request resident if that leaves `spare_pages`. A new one starts from the longest cached part
  // of `prefix`. A paused one is resident already while it is Later. Throws if a state cannot be allocated or copied.
  Admission admit(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages);
  // Before the request's first prefill step, this takes what has been cached since admit(). Returns Match::shared.
  int skip_cached(RequestMemory& memory, const Prefix& prefix);
  // Returns false if there are too few pages. It waits if the pages that it needs are still being copied to the host.
  bool grow(RequestMemory& memory, int tokens);
  // Swaps the request out to host memory, from which admit() brings back the same bits.
  void pause(RequestMemory& memory);
  void release(RequestMemory& memory);
  // Attention multiplies unused parts of a page by zero, so numbers that are not finite must not reach another request.
  // Nor must they outlast the process, in case a passing fault made them.
  void scrub(const RequestMemory& memory, const Prefix& prompt);
  // Offers the prefix cache the part of the request's prompt at which its state stands.
  void remember(const RequestMemory& memory, const Prefix& prefix);
  // Forgets the prefixes that are in memory, once no copy is under way.
  void forget_prefixes();

  // Call this before each decoding round while wants_to_lend(), with every request that has pages. Weights get back
  // some of the memory that pages have taken, for which pages may move, and idle prefixes go to the host.
  void lend_pages(std::span<RequestMemory* const> requests);
  [[nodiscard]] bool wants_to_lend() const { return idle_rounds_ > 0 || pool_.size_after_lending(); }

  // Takes note of the copies that have ended and starts others. Tells whether any has ended since the last call.
  bool poll();
  // Whether poll() has yet to see a copy end.
  [[nodiscard]] bool copying() const;
  // Writes to the disk what is not there yet, for a bounded time.
  void flush();

  [[nodiscard]] const RequestStateLayout& layout() const { return layout_; }
  PrefixCache& prefixes() { return prefixes_; }
  [[nodiscard]] int tokens_in_use() const { return pool_.in_requests() * ops::kPageTokens; }

 private:
  [[nodiscard]] std::int64_t copies_ended() const;
  // Whether take_state() would give room for trees of `tree_rows`. It gives the roomiest state that there is.
  [[nodiscard]] bool has_state(int tree_rows = 1) const;
  StateBlock take_state();
  [[nodiscard]] int whole_states() const;
  void make_states(int count);
  void add_pages(RequestMemory& memory, int total);
  void upload_pages(const RequestMemory& memory, std::size_t first);
  void start_from(RequestMemory& memory, const PrefixCache::Match& match);
  Admission begin(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages);
  // These, with pause(), are in swap.cpp.
  [[nodiscard]] std::vector<Copier::Copy> state_copies(const StateBlock& state, const Swap& swap, bool to_host) const;
  Admission resume(RequestMemory& memory, int tokens, int spare_pages);

  ops::Device& device_;
  ops::HandleTable& handles_;
  RequestStateLayout layout_;
  PagePool pool_;
  ops::Handle cache_;
  Copier copier_;
  PrefixCache prefixes_;
  Fetches fetches_;
  int most_states_;
  int states_made_ = 0;
  std::vector<ops::Buffer> states_;
  std::vector<StateBlock> free_states_;
  int leaving_pages_ = 0;  // that paused requests will give up when they have been copied
  int idle_rounds_ = 0;    // for which idle prefixes have kept weights out
  std::int64_t polled_ = 0;
  std::unique_ptr<DiskTier> disk_;
};

}  // namespace outrider
