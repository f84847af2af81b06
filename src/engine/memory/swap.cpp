// Moves a paused request to host memory and back.
#include "engine/memory/swap.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "engine/memory/mirror.h"
#include "engine/memory/residency.h"

namespace outrider {
namespace {

constexpr auto kRequest = PagePool::Holder::Request;
constexpr std::size_t kPagesInAJob = 8;

void end_job(Swap& swap, const std::string& error) {
  --swap.jobs;
  if (swap.error.empty()) swap.error = error;
}

}  // namespace

std::vector<Copier::Copy> Residency::state_copies(const StateBlock& state, const Swap& swap, bool to_host) const {
  std::vector<Copier::Copy> copies;
  const auto add = [&](std::byte* on_device, std::size_t offset, std::size_t bytes) {
    std::byte* on_host = swap.data.get() + offset;
    const Copier::Copy whole{to_host ? on_host : on_device, to_host ? on_device : on_host, bytes};
    std::ranges::copy(in_blocks(whole, pool_.page_bytes()), std::back_inserter(copies));
  };
  add(state.data, 0, layout_.pending);
  const std::size_t row_bytes = layout_.pending_row_bytes();
  for (int layer = 0; layer < layout_.pending_layers; ++layer) {
    const std::size_t at = row_bytes * ops::kMaxTreeRows * layer;
    add(handles_.address(state.handles.pending) + at, layout_.pending + at, row_bytes * swap.tree_rows);
  }
  return copies;
}

// The last pages are the request's own. They go first and in small jobs, since another request is waiting for one.
void Residency::pause(RequestMemory& memory) {
  const std::size_t page_bytes = pool_.page_bytes();
  const auto swap = std::make_shared<Swap>(
      Swap{.data = allocate_on(device_, MemoryKind::Pageable, layout_.bytes + memory.pages_.size() * page_bytes),
           .pages = memory.pages_.size(),
           .tree_rows = memory.state_.tree_rows});
  memory.swap_ = swap;
  while (!memory.pages_.empty()) {
    std::vector<std::int32_t> pages;
    std::vector<Copier::Copy> copies;
    for (; !memory.pages_.empty() && pages.size() < kPagesInAJob; memory.pages_.pop_back()) {
      pages.push_back(memory.pages_.back());
      copies.push_back({swap->data.get() + layout_.bytes + (memory.pages_.size() - 1) * page_bytes,
                        pool_.address(pages.back()), page_bytes});
    }
    const auto leaving = static_cast<int>(
        std::ranges::count_if(pages, [&](std::int32_t page) { return pool_.held_by_one_request(page); }));
    leaving_pages_ += leaving;
    ++swap->jobs;
    copier_.submit(leaving > 0 ? Copier::Urgency::Stalling : Copier::Urgency::Awaited, Copier::Direction::ToHost,
                   std::move(copies), [this, swap, pages, leaving](const std::string& error) {
                     end_job(*swap, error);
                     pool_.release(pages, kRequest);
                     leaving_pages_ -= leaving;
                   });
  }
  const StateBlock state = std::exchange(memory.state_, {});
  ++swap->jobs;
  copier_.submit(Copier::Urgency::Awaited, Copier::Direction::ToHost, state_copies(state, *swap, true),
                 [this, swap, state](const std::string& error) {
                   end_job(*swap, error);
                   free_states_.push_back(state);
                 });
}

Admission Residency::resume(RequestMemory& memory, int tokens, int spare_pages) {
  const std::shared_ptr<Swap> swap = memory.swap_;
  if (!swap->error.empty()) throw std::runtime_error("the request was paused, and its copy failed: " + swap->error);
  if (swap->jobs > 0) return Admission::Later;
  if (memory.resident()) {
    upload_pages(memory, 0);
    memory.swap_.reset();
    // Unmapping so much memory takes milliseconds.
    copier_.submit(
        Copier::Urgency::Ahead, 1, [swap](const Copier::Lane&, std::size_t) { swap->data.reset(); },
        [](const std::string&) {});
    return Admission::Done;
  }

  const int total = pages_for(tokens);
  if (total + spare_pages > pool_.available()) return Admission::Full;
  if (!prefixes_.free_pages(total) || !has_state(swap->tree_rows)) return Admission::Later;
  memory.state_ = take_state();
  add_pages(memory, total);
  const std::size_t page_bytes = pool_.page_bytes();
  std::vector<Copier::Copy> copies = state_copies(memory.state_, *swap, false);
  for (std::size_t i = 0; i < swap->pages; ++i) {
    copies.push_back({pool_.address(memory.pages_[i]), swap->data.get() + layout_.bytes + i * page_bytes, page_bytes});
  }
  pool_.hold(memory.pages_, kRequest);
  ++swap->jobs;
  copier_.submit(Copier::Urgency::Awaited, Copier::Direction::ToDevice, std::move(copies),
                 [this, swap, pages = memory.pages_](const std::string& error) {
                   end_job(*swap, error);
                   pool_.release(pages, kRequest);
                   if (swap->abandoned) free_states_.push_back(*swap->abandoned);
                 });
  return Admission::Later;
}

}  // namespace outrider
