#include "engine/memory/residency.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "engine/memory/disk_tier.h"
#include "engine/memory/mirror.h"
#include "engine/memory/swap.h"

namespace outrider {
namespace {

constexpr auto kRequest = PagePool::Holder::Request;

// One thread's memcpy() is several times slower than a GPU's bus. On a CPU, more would take the steps' cores.
int copy_threads(const ops::Device& device) {
  if (!device.traits().asynchronous) return 1;
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, 4);
}

// Holds the pages that the device has, while room is made for the others.
class PageHold {
 public:
  PageHold(PagePool& pool, std::vector<std::int32_t> pages) : pool_(pool), pages_(std::move(pages)) {
    std::erase(pages_, kNoPage);
    pool_.hold(pages_, kRequest);
  }
  PageHold(const PageHold&) = delete;
  PageHold& operator=(const PageHold&) = delete;
  ~PageHold() { pool_.release(pages_, kRequest); }

  [[nodiscard]] int size() const { return static_cast<int>(pages_.size()); }

 private:
  PagePool& pool_;
  std::vector<std::int32_t> pages_;
};

}  // namespace

Residency::Residency(Model& model, ops::Device& device, const MemoryPlan& plan, const RequestStateLayout& layout,
                     const DiskOptions* disk, ops::PageSpace* space)
    : device_(device),
      handles_(model.handles()),
      layout_(layout),
      pool_(device, pages_for(plan.cache_tokens), model.page_bytes(), space),
      cache_(handles_.add(pool_.address(0))),
      copier_(device, pool_.page_bytes(), copy_threads(device)),
      prefixes_(device, handles_, pool_, copier_,
                {layout.snapshot_bytes(), plan.device_snapshots, plan.host_snapshots, plan.prefix_host}),
      fetches_(pool_, prefixes_, copier_),
      most_states_(plan.max_requests) {
  // An allocation on a GPU would hold up the running requests, and the plan has set the memory aside anyway.
  if (device.traits().commits_memory) {
    make_states(whole_states());
    if (states_made_ < most_states_) make_states(most_states_ - states_made_);
  }
  if (disk != nullptr) disk_ = std::make_unique<DiskTier>(device, pool_, prefixes_, *disk);
}

Residency::~Residency() { copier_.stop(); }

int Residency::whole_states() const {
  return layout_.pending_layers > 0 ? std::min(most_states_, kUsualRequests) : most_states_;
}

void Residency::make_states(int count) {
  const int sharing = states_made_ < whole_states() ? 1 : kCrowdSharing;
  const int tree_rows = ops::kMaxTreeRows / sharing;
  const std::size_t set_bytes = layout_.bytes - layout_.pending;
  const std::size_t sets = (count + sharing - 1) / sharing;
  const std::vector<Elements> runs{
      {static_cast<std::size_t>(count), layout_.pending, SharedPart::Recurrent, layout_.priors},
      {sets, set_bytes, SharedPart::Pending}};
  const std::size_t bytes = count * layout_.pending + sets * set_bytes;
  std::byte* all = states_.emplace_back(allocate_on(device_, MemoryKind::Device, bytes, runs)).get();
  for (int i = 0; i < count; ++i) {
    std::byte* data = all + i * layout_.pending;
    std::byte* set = all + count * layout_.pending + i / sharing * set_bytes;
    free_states_.push_back(
        {.data = data,
         .tree_rows = tree_rows,
         .priors = data + layout_.priors,
         .priors_handle = handles_.add(data + layout_.priors),
         .handles = {.cache = cache_,
                     .pages = handles_.add(data + layout_.page_table),
                     .state = handles_.add(data + layout_.recurrent),
                     .pending = handles_.add(set + layout_.pending_row_bytes() * tree_rows * (i % sharing)),
                     .hidden = layout_.hidden_row > 0 ? handles_.add(data, layout_.hidden_row) : ops::Handle{}}});
  }
  states_made_ += count;
}

bool Residency::has_state(int tree_rows) const {
  return states_made_ < (tree_rows > kCrowdTreeRows ? whole_states() : most_states_) ||
         std::ranges::any_of(free_states_, [&](const StateBlock& state) { return state.tree_rows >= tree_rows; });
}

StateBlock Residency::take_state() {
  if (free_states_.empty()) {
    make_states(states_made_ < whole_states() ? 1 : std::min(kCrowdSharing, most_states_ - states_made_));
  }
  const auto roomiest = std::ranges::max_element(free_states_, {}, &StateBlock::tree_rows);
  const StateBlock state = *roomiest;
  free_states_.erase(roomiest);
  return state;
}

void Residency::add_pages(RequestMemory& memory, int total) {
  while (std::ssize(memory.pages_) < total) memory.pages_.push_back(pool_.take());
}

void Residency::upload_pages(const RequestMemory& memory, std::size_t first) {
  device_.upload(memory.state_.data + layout_.page_table + first * sizeof(std::int32_t),
                 std::as_bytes(std::span(memory.pages_).subspan(first)));
}

void Residency::start_from(RequestMemory& memory, const PrefixCache::Match& match) {
  prefixes_.restore(*match.entry, memory.state_.data + layout_.snapshot());
  memory.cached_tokens_ = match.length;
}

Admission Residency::admit(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages) {
  // The search is too slow to repeat in every round, and only the end of a copy can change its answer.
  if (copying() && memory.put_off_at_ == copies_ended()) return Admission::Later;
  const Admission admission =
      memory.swap_ ? resume(memory, tokens, spare_pages) : begin(memory, prefix, tokens, spare_pages);
  memory.put_off_at_ = admission == Admission::Later ? copies_ended() : -1;
  return admission;
}

Admission Residency::begin(RequestMemory& memory, const Prefix& prefix, int tokens, int spare_pages) {
  const PrefixCache::Match match = prefixes_.find(prefix);
  const DiskTier::Match stored = disk_ ? disk_->find(prefix, match.length) : DiskTier::Match{};
  const bool from_disk = stored.length > 0;
  const Prefix cached = prefix.first(from_disk ? stored.length : match.length);
  const std::vector<std::int32_t> pages = prefixes_.pages_on_device(cached);
  if (fetches_.brings(cached, pages)) return Admission::Later;

  const PageHold present(pool_, pages);
  const int total = pages_for(tokens);
  if (total - present.size() + spare_pages > pool_.available()) return Admission::Full;
  prefixes_.touch(match);
  if (!prefixes_.free_pages(total - present.size())) return Admission::Later;
  if (from_disk) {
    fetches_.start(cached, pages, true, stored.fork, disk_->source(stored));
    return Admission::Later;
  }
  if (match.entry && (!match.entry->room || present.size() < std::ssize(pages))) {
    fetches_.start(cached, pages, !match.entry->room, match.entry->fork, fetches_.from_host(match.entry));
    return Admission::Later;
  }
  if (!has_state()) return Admission::Later;

  memory.state_ = take_state();
  memory.pages_ = pages;
  pool_.hold(pages, kRequest);
  if (match.entry) {
    start_from(memory, match);
  } else if (layout_.priors > layout_.recurrent) {
    device_.zero(memory.state_.data + layout_.recurrent, layout_.priors - layout_.recurrent);
  }
  add_pages(memory, total);
  upload_pages(memory, 0);
  return Admission::Done;
}

int Residency::skip_cached(RequestMemory& memory, const Prefix& prefix) {
  const PrefixCache::Match match = prefixes_.find(prefix, true);
  if (match.length > memory.cached_tokens_) {
    const std::vector<std::int32_t> pages = prefixes_.pages_on_device(prefix.first(match.length));
    pool_.hold(pages, kRequest);
    pool_.release(std::span(memory.pages_).first(pages.size()), kRequest);
    std::ranges::copy(pages, memory.pages_.begin());
    upload_pages(memory, 0);
    prefixes_.touch(match);
    start_from(memory, match);
  }
  return match.shared;
}

bool Residency::grow(RequestMemory& memory, int tokens) {
  const int had = static_cast<int>(memory.pages_.size());
  const int more = pages_for(tokens) - had;
  if (more <= 0) return true;
  while (more > pool_.available() || !prefixes_.free_pages(more)) {
    if (more > pool_.available() + leaving_pages_) return false;
    copier_.wait();
  }
  add_pages(memory, had + more);
  upload_pages(memory, had);
  return true;
}

void Residency::release(RequestMemory& memory) {
  if (memory.swap_ && memory.swap_->jobs > 0 && memory.resident()) {
    // The copy that brings the request back still writes to its state.
    memory.swap_->abandoned = std::exchange(memory.state_, {});
  }
  pool_.release(memory.pages_, kRequest);
  memory.pages_.clear();
  if (memory.resident()) free_states_.push_back(std::exchange(memory.state_, {}));
}

void Residency::forget_prefixes() {
  prefixes_.clear();
  while (copying()) {
    copier_.wait();
    if (disk_) disk_->wait();
  }
  prefixes_.clear();
}

void Residency::scrub(const RequestMemory& memory, const Prefix& prompt) {
  forget_prefixes();
  if (disk_) {
    disk_->discard(prompt);
    disk_->wait();
  }
  for (const std::int32_t page : memory.pages_) {
    if (pool_.held_by_one_request(page)) device_.zero(pool_.address(page), pool_.page_bytes());
  }
}

void Residency::remember(const RequestMemory& memory, const Prefix& prefix) {
  if (memory.swap_) return;
  const std::optional<ops::Handle> room = prefixes_.reserve(prefix, false);
  if (!room) return;
  if (*room) device_.copy(handles_.address(*room), memory.state_.data + layout_.snapshot(), layout_.snapshot_bytes());
  prefixes_.store(prefix, memory.pages_, *room, false);
}

std::int64_t Residency::copies_ended() const { return copier_.reported() + (disk_ ? disk_->copier().reported() : 0); }

bool Residency::copying() const { return copier_.busy() || (disk_ && disk_->copier().busy()); }

bool Residency::poll() {
  copier_.poll();
  if (disk_) disk_->poll();
  prefixes_.copy_ahead();
  return std::exchange(polled_, copies_ended()) != copies_ended();
}

void Residency::flush() {
  if (disk_) disk_->flush();
}

}  // namespace outrider
